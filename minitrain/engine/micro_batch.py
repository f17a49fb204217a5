"""A micro-batch: the examples that one replica takes through the model in one forward and one backward pass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minitrain.comm.mesh import Mesh
from minitrain.engine.options import EngineOptions
from minitrain.engine.precision import as_input
from minitrain.engine.split_window import SplitWindow
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.forward_context import Context


class MicroBatch(NamedTuple):
    """As the caller gives it. A replica that has no examples gives empty arrays, or None."""

    x: Array | None
    targets: Any = None
    indices: Array | None = None  # The examples' places in the data set, which key dropout.
    documents: Array | None = None  # For packed rows: the document that each token belongs to.

    @property
    def examples(self) -> int:
        return 0 if self.x is None else len(self.x)

    def copy(self) -> "MicroBatch":
        """The caller may fill its arrays anew before the backward pass has run."""
        return MicroBatch(*(np.array(part) if isinstance(part, np.ndarray) else part for part in self))


@dataclass(eq=False)
class Pass:
    """One micro-batch on its way through the model. `Engine.forward` returns it as the cache."""

    x: Array | None  # At the run's precision.
    examples: int
    context: Context
    targets: Any = field(default=None, repr=False)
    caches: Any = field(default=None, repr=False)
    output_shape: tuple[int, ...] | None = None
    # Zeros, if it has no examples but its layers must run all the same: other ranks' tokens come to its experts.
    idle_dy: Array | None = None
    open_in: object = None  # The step in which `backward` may still take it.


def new_pass(
    batch: MicroBatch, step: int, number: int, mesh: Mesh, options: EngineOptions, needs_x: bool
) -> Pass:
    """This rank's input at the run's precision, and the Context that the layers see. Evaluation is `step` 0."""
    if batch.x is None:
        if needs_x:
            raise UsageError(
                "a rank without examples still has work for its experts: pass it x[:0], and not None"
            )
        return Pass(None, 0, Context(step > 0, options.seed, step, draws={}))
    x, indices, documents = np.asarray(batch.x), batch.indices, batch.documents
    if not len(x):  # Only the model knows the shape of its empty outputs, so it gets one example of zeros.
        x, indices, documents = np.zeros((1, *x.shape[1:]), x.dtype), None, None
    if indices is None:  # Micro-batches that are dealt in turn get the same masks on any number of ranks.
        indices = ((number * mesh.data.size + mesh.data.rank) << 32) + np.arange(len(x))
    with np.errstate(over="ignore", invalid="ignore"):
        x = as_input(x, options.master_dtype, options.storage_dtype)
    documents = None if documents is None else np.asarray(documents)
    context = Context(step > 0, options.seed, step, np.asarray(indices), {}, documents)
    if options.block_count > 1:
        window = SplitWindow(mesh.context, options.block_count, x, context)
        x, context = window.own_tokens(x), window.own_context(context)
    return Pass(x, batch.examples, context, batch.targets)

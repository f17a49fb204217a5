"""A micro-batch: the examples that one replica takes through the model in one forward and one backward pass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minitrain.nn.arrays import Array
from minitrain.nn.layer import Context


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
    caches: Any = field(default=None, repr=False)
    output_shape: tuple[int, ...] | None = None
    open_in: object = None  # The step in which `backward` may still take it.

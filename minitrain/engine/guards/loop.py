"""The slips that a training loop of one's own can make, each caught with a message that names the cure."""

import math
from dataclasses import dataclass

import numpy as np

from minitrain.comm.mesh import Mesh
from minitrain.engine.guards.ranks import checksum, require_agreement
from minitrain.errors import UsageError, warn
from minitrain.nn.arrays import Array, Cache


@dataclass(eq=False)
class Pass:
    """What `Engine.forward` keeps for `Engine.backward`."""

    caches: list[Cache]
    examples: int
    shape: tuple[int, ...] | None  # Of the outputs, if there were any.
    open_in: object = None  # The step in which backward may still take it.


class LoopGuard:
    """Follows one step's calls: forward and backward any number of times, and then the update."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._step = 1
        self.averaging = False  # Whether the EMA and the weights have changed places.
        self.start_step()

    def start_step(self) -> None:
        self.forwards = self.backwards = 0
        self.closed = False  # Whether the ranks have begun to sum the step's gradients.
        self._this_step = object()
        self._first_input: int | None = None
        self._numbered = True

    def before_forward(self, x: Array | None, training: bool, numbered: bool) -> None:
        if self._mesh.pipeline.size > 1 and self.forwards > (self.backwards if training else 0):
            raise UsageError(
                "in a pipeline, call backward after each forward in training, and evaluate only between steps, with "
                "training=False. The schedule puts the passes in order"
            )
        if (
            training
            and not self.forwards
            and x is not None
            and self._is_audited
            and self._mesh.world.size > 1
        ):
            self._first_input, self._numbered = checksum(x), numbered

    def after_forward(self, cache: Pass) -> None:
        self.forwards += 1
        cache.open_in = self._this_step

    def backward(self, dy: Array | None, cache: Pass, last: bool) -> None:
        if not isinstance(cache, Pass) or cache.open_in is not self._this_step:
            raise UsageError(
                "backward(dy, cache) needs the cache of a forward pass of this Engine in training, made since the "
                "last update, and takes each cache once"
            )
        if self.closed:
            raise UsageError(
                "this step's gradients are summed already, by last=True or gradients(); call update"
            )
        if (shape := None if dy is None else np.shape(dy)) != cache.shape:
            found = "None" if dy is None else f"shape {shape}"
            raise UsageError(f"backward needs the outputs' gradient, of shape {cache.shape}, but got {found}")
        cache.open_in = None
        self.backwards += 1
        self.closed = last

    def before_update(self) -> None:
        self._require_real_weights("update")
        if not self.backwards or (self._mesh.pipeline.size > 1 and self.forwards > self.backwards):
            raise UsageError(
                "update was called with no backward since the last update or, in a pipeline, the last forward. A "
                "rank that has no examples still calls forward and backward, with an empty array"
            )

    def audit(self, lr: float, loss: float) -> None:
        """Collective, once a step."""
        if not math.isfinite(loss):
            self._mesh.world.barrier()  # If only some ranks were about to skip, the guard names this line.
        if self._is_audited and self._mesh.world.size > 1:
            require_agreement(self._mesh.world, {"lr": lr}, "Every rank must make the same update")
            self._compare_inputs()
        self._step += 1

    @property
    def _is_audited(self) -> bool:
        """Steps 1, 2, 4, 8, …: often enough to notice, and it costs nothing."""
        return self._step.bit_count() == 1

    def _compare_inputs(self) -> None:
        mesh = self._mesh
        inputs = set(mesh.world.all_gather_objects((mesh.data.rank, self._first_input)))
        share = "Give a rank its replica's share, such as batch[data.rank :: data.size] with data = engine.mesh.data"
        if len(inputs) > mesh.data.size:
            raise UsageError(
                f"ranks that hold parts of one replica passed different examples to forward. {share}"
            )
        all_alike = mesh.data.size > 1 and len({value for _, value in inputs}) == 1
        if all_alike and self._step == 1 and not self._numbered and mesh.world.rank == 0:
            warn(f"every rank passed the same examples to forward, so each is counted several times. {share}")

    def _require_real_weights(self, action: str) -> None:
        if self.averaging:
            raise UsageError(f"{action} inside averaged_weights() would take the EMA for the weights")

    def require_between_steps(self, action: str) -> None:
        self._require_real_weights(action)
        if self.backwards:
            raise UsageError(f"{action} in the middle of a step would lose its gradients; call update first")

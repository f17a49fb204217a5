"""The mistakes that a training loop of one's own can make, each caught with a message that names the cure."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import numpy as np

from minitrain.comm import Communicator
from minitrain.comm.mesh import Mesh
from minitrain.engine.guards.ownership import Ownership
from minitrain.engine.guards.ranks import checksum, require_agreement
from minitrain.engine.micro_batch import MicroBatch, Pass
from minitrain.errors import RunError, UsageError, warn
from minitrain.nn.arrays import Array

_PATIENCE = 10  # Non-finite steps in a row that a lower loss scale cannot explain.
_SHARE = "Give a rank its replica's share, such as batch[data.rank :: data.size] with data = engine.mesh.data"
_DIFFERENT = f"ranks that hold parts of one replica passed different examples to forward. {_SHARE}"


class LoopGuard:
    """Follows one step's calls: forward and backward any number of times, or accumulate, and then the update."""

    def __init__(self, mesh: Mesh, ownership: Ownership) -> None:
        self.ownership = ownership
        self.most_open = 0  # Forward passes that waited for their backward pass at the same time.
        self._mesh = mesh
        self._step = 1
        self._evaluations = 0
        self._averaging = False  # Whether the EMA and the weights have changed places.
        self.start_step()

    def start_step(self) -> None:
        self.forwards = self.backwards = 0
        self.closed = False  # Whether the ranks have begun to sum the step's gradients.
        self._this_step = object()
        self._first_input: int | None = None
        self._numbered = True

    @contextmanager
    def forward(self, batch: MicroBatch, cache: Pass) -> Iterator[None]:
        self._before_passes([batch], cache.context.training)
        with overflow_ignored():
            yield
        if cache.context.training:
            self.forwards += 1
            self.most_open = max(self.most_open, self.forwards - self.backwards)
            cache.open_in = self._this_step

    @contextmanager
    def backward(self, dy: Array | None, cache: Pass, mean_over: float | None, last: bool) -> Iterator[None]:
        if not isinstance(cache, Pass) or cache.open_in is not self._this_step:
            raise UsageError(
                "backward(dy, cache) needs the cache of a forward pass of this Engine in training, made since the "
                "last update, and takes each cache once"
            )
        if self.closed:
            raise UsageError(
                "this step's gradients are summed already, by last=True, accumulate or gradients(); call update"
            )
        if (shape := None if dy is None else np.shape(dy)) != cache.output_shape:
            found = "None" if dy is None else f"shape {shape}"
            raise UsageError(
                f"backward needs the outputs' gradient, of shape {cache.output_shape}, but got {found}"
            )
        if mean_over is None and (terms := cache.context.loss_terms):
            raise UsageError(
                f"a layer adds the term {next(iter(terms.values())).name!r} to the loss, so the Engine must know the "
                "global batch size B. Call backward(dy, cache, mean_over=B) with dy undivided, or use accumulate"
            )
        self.ownership.claim()
        cache.open_in, self.closed = None, last
        with overflow_ignored():
            yield
        self.backwards += 1

    def micro_batches(self, given: Iterable[Sequence[Any]]) -> list[MicroBatch]:
        """What `accumulate` was given. A generator may fill the same arrays again and again, so those are copied."""
        self.require_between_steps("accumulate")
        batches = []
        for parts in given:
            if not isinstance(parts, tuple | list) or not 2 <= len(parts) <= len(MicroBatch._fields):
                raise UsageError("accumulate takes a list of micro-batches, each a tuple (x, targets)")
            batches.append(
                MicroBatch(*parts) if isinstance(given, list | tuple) else MicroBatch(*parts).copy()
            )
        if not batches:
            raise UsageError(
                "accumulate needs a micro-batch. A replica that has no examples gives empty arrays"
            )
        self._before_passes(batches, training=True)
        return batches

    @contextmanager
    def accumulate(self, micro_batches: int) -> Iterator[None]:
        self.forwards = self.backwards = micro_batches
        self.closed = True
        if self._mesh.pipeline.size == 1:
            self.most_open = max(self.most_open, 1)
        with overflow_ignored():
            yield

    @contextmanager
    def update(self, lr: float, loss: float) -> Iterator[None]:
        self._require_real_weights("update")
        if not self.backwards:
            raise UsageError(
                "update was called with no backward since the last update. A rank that has no examples still calls "
                "forward and backward, with an empty array"
            )
        self.ownership.claim()
        self.ownership.before_update()
        world = self._mesh.world
        if not math.isfinite(loss):
            world.barrier()  # If only some ranks were about to skip, the guard names this line.
        if _is_audited(self._step) and world.size > 1:
            require_agreement(world, {"lr": lr}, "Every rank must make the same update")
            self._compare_first_inputs()
        self._step += 1
        with overflow_ignored():
            yield
        self.start_step()

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        self._averaging = not self._averaging
        try:
            yield
        finally:
            self._averaging = not self._averaging

    def require_between_steps(self, action: str) -> None:
        self._require_real_weights(action)
        if self.backwards:
            raise UsageError(f"{action} in the middle of a step would lose its gradients; call update first")

    def _before_passes(self, batches: list[MicroBatch], training: bool) -> None:
        mesh, first = self._mesh, batches[0]
        self.ownership.claim()
        self.ownership.require_same_arrays()
        self._evaluations += not training
        _require_same_examples(batches, mesh.tensor)
        _require_same_examples(batches, mesh.context)
        # Each such check holds the pipeline's ranks together, so it is made only now and then.
        if not training and _is_audited(self._evaluations):
            _require_same_examples(batches, mesh.pipeline)
        if training and not self.forwards and _is_audited(self._step) and mesh.world.size > 1:
            self._first_input, self._numbered = _checksum(first), first.indices is not None

    def _compare_first_inputs(self) -> None:
        mesh = self._mesh
        inputs = set(mesh.world.all_gather_objects((mesh.data.rank, self._first_input)))
        if len(inputs) > mesh.data.size:
            raise UsageError(_DIFFERENT)
        all_alike = mesh.data.size > 1 and len({value for _, value in inputs}) == 1
        if all_alike and self._step == 1 and not self._numbered and mesh.world.rank == 0:
            warn(
                f"every rank passed the same examples to forward, so each is counted several times. {_SHARE}"
            )

    def _require_real_weights(self, action: str) -> None:
        if self._averaging:
            raise UsageError(f"{action} inside averaged_weights() would take the EMA for the weights")


class _Position(Protocol):
    step: int
    hopeless_steps: int


def require_progress(position: _Position, hopeless: bool) -> None:
    position.hopeless_steps = position.hopeless_steps + 1 if hopeless else 0
    if position.hopeless_steps >= _PATIENCE:
        raise RunError(
            f"the loss or its gradient has not been finite for {_PATIENCE} steps in a row, up to step "
            f"{position.step}. Try a lower --lr, --clip-norm, or a wider --precision"
        )


def overflow_ignored() -> AbstractContextManager[object]:
    """`update` looks for it, on all ranks together."""
    return np.errstate(over="ignore", invalid="ignore")


def _is_audited(count: int) -> bool:
    """1, 2, 4, 8, …: often enough to notice, and it costs nothing."""
    return count.bit_count() == 1


def _checksum(batch: MicroBatch) -> int:
    return 0 if batch.x is None else checksum(np.asarray(batch.x))


def _require_same_examples(batches: list[MicroBatch], group: Communicator) -> None:
    if group.size > 1 and len(set(group.all_gather(np.array([hash(tuple(map(_checksum, batches)))])))) > 1:
        raise UsageError(_DIFFERENT)

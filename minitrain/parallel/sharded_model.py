"""A model as a chain of units, each wrapped in the same stage."""

import copy
import importlib
from collections.abc import Sequence

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.layer import Context
from minitrain.parallel.tied_weights import staged, with_inner
from minitrain.parallel.unit import Unit
from minitrain.parallel.zero_stage import Stage

STAGES = {"ddp": "DDP", "zero1": "Zero1", "zero2": "Zero2", "zero3": "Zero3"}  # Module and class.


class ShardedModel:
    """Every method is collective: all ranks call it, those without a micro-batch passing None."""

    def __init__(self, units: Sequence[Unit], stage: str, comm: Communicator, exact: bool = False) -> None:
        kind = getattr(importlib.import_module(f"minitrain.parallel.{stage}"), STAGES[stage])
        self.stages: list[Stage] = [staged(unit, lambda unit: kind(unit, comm, exact)) for unit in units]
        # The same list, unless weights are tied: then some stages run others inside them.
        self.all_stages = [inner for stage in self.stages for inner in with_inner(stage)]

    def zero_gradients(self) -> None:
        for stage in self.all_stages:
            stage.zero_gradients()

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, list[Cache]]:
        caches = []
        for stage in self.stages:
            x, cache = stage.forward(x, context)
            if context.training:
                caches.append(cache)
        return x, caches

    def backward(self, dy: Array | None, caches: list[Cache], *, last: bool) -> Array | None:
        """Returns dx. Empties `caches`, freeing activations as it goes. The `last` micro-batch ends in the sum."""
        for stage in reversed(self.stages):
            dy = stage.backward(dy, caches.pop())
            if last:
                stage.before_update()
        return dy

    def before_update(self, *, after_last: bool) -> None:
        """Sum over the ranks whatever a backward pass that knew itself the last has not."""
        for stage in reversed(self.stages):
            for remaining in with_inner(stage)[after_last:]:
                remaining.before_update()

    def after_update(self) -> None:
        for stage in self.all_stages:
            stage.after_update()

    def part(self, units: slice) -> "ShardedModel":
        """Some of the units, such as one pipeline stage's, as a model of their own."""
        part = copy.copy(self)
        part.stages = self.stages[units]
        part.all_stages = [inner for stage in part.stages for inner in with_inner(stage)]
        return part

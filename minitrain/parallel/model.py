"""A model as a chain of units, each wrapped in the same stage."""

import importlib
from collections.abc import Sequence

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.layer import Context
from minitrain.parallel.stage import Stage
from minitrain.parallel.unit import Unit

STAGES = {"ddp": "DDP", "zero1": "Zero1", "zero2": "Zero2", "zero3": "Zero3"}  # Module and class.


class ShardedModel:
    """Every method is collective: all ranks call it, those without a micro-batch passing None."""

    def __init__(self, units: Sequence[Unit], stage: str, comm: Communicator, exact: bool = False) -> None:
        wrap = getattr(importlib.import_module(f"minitrain.parallel.{stage}"), STAGES[stage])
        self.stages: list[Stage] = [wrap(unit, comm, exact) for unit in units]

    def zero_gradients(self) -> None:
        for stage in self.stages:
            stage.zero_gradients()

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, list[Cache]]:
        caches = []
        for stage in self.stages:
            x, cache = stage.forward(x, context)
            if context.training:
                caches.append(cache)
        return x, caches

    def backward(self, dy: Array | None, caches: list[Cache], *, last: bool) -> None:
        """Empties `caches`, freeing activations as it goes. The step's `last` micro-batch ends in the sum."""
        for stage in reversed(self.stages):
            dy = stage.backward(dy, caches.pop())
            if last:
                stage.before_update()

    def after_update(self) -> None:
        for stage in self.stages:
            stage.after_update()

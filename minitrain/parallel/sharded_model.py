"""A model as a chain of units, each wrapped in the same ZeRO stage."""

import copy
import importlib
from collections.abc import Sequence

from minitrain.comm import Communicator
from minitrain.meter.meter import Meter
from minitrain.nn.arrays import Array, Cache, DType
from minitrain.nn.forward_context import Context
from minitrain.nn.layer import Layer
from minitrain.nn.parameter import Parameter
from minitrain.parallel.frozen import Frozen
from minitrain.parallel.unit import Unit
from minitrain.parallel.zero_stage import ZeroStage

STAGES = {"ddp": "DDP", "zero1": "Zero1", "zero2": "Zero2", "zero3": "Zero3"}  # Module and class.


class ShardedModel:
    """Every method is collective: all ranks call it, those without a micro-batch passing None."""

    def __init__(self, units: Sequence[Unit], stage: str, comm: Communicator, exact: bool = False) -> None:
        self.units = [in_zero_stage(unit, stage, comm, exact) for unit in units]
        # The same list, unless some units run others inside them.
        self.all_units = [inner for unit in self.units for inner in with_inner(unit)]
        self.experts: list[ZeroStage] = []  # Units that a layer runs by itself; see experts.py.

    def zero_gradients(self) -> None:
        for unit in self.all_units + self.experts:
            unit.zero_gradients()

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, list[Cache]]:
        caches = []
        for unit in self.units:
            x, cache = unit.forward(x, context)
            if context.training:
                caches.append(cache)
        return x, caches

    def backward(self, dy: Array | None, caches: list[Cache], *, last: bool) -> Array | None:
        """Returns dx. Empties `caches`, freeing activations as it goes. The `last` micro-batch ends in the sum."""
        for unit in reversed(self.units):
            dy = unit.backward(dy, caches.pop())
            if last:
                unit.before_update()
        return dy

    def before_update(self, *, after_last: bool) -> None:
        """Sum the gradients over the ranks. `after_last` says that `backward` has summed the outermost units'."""
        for unit in reversed(self.units):
            outermost, *inner = with_inner(unit)
            for remaining in inner if after_last else (outermost, *inner):
                remaining.before_update()
        for expert in self.experts:
            expert.before_update()

    def after_update(self) -> None:
        for unit in self.all_units + self.experts:
            unit.after_update()

    def part(self, units: slice) -> "ShardedModel":
        """Some of the units, such as one pipeline stage's, as a model of their own."""
        part = copy.copy(self)
        part.units = self.units[units]
        part.all_units = [inner for unit in part.units for inner in with_inner(unit)]
        return part


def in_zero_stage(unit: Unit, stage: str, comm: Communicator, exact: bool) -> ZeroStage:
    """Wrap the unit, and likewise those inside it."""
    if isinstance(unit, OuterUnit) and unit.inner.layout.parameters:
        unit.wrapped_inner = in_zero_stage(unit.inner, stage, comm, exact)
    if unit.frozen:
        return Frozen(unit, comm, sharded=stage == "zero3")
    module = importlib.import_module(f"minitrain.parallel.{stage}")
    wrapped: ZeroStage = getattr(module, STAGES[stage])(unit, comm, exact)
    return wrapped


class OuterUnit(Unit):
    """A further flat buffer for the layers of an `inner` unit.

    Parameters can share a buffer only if they are treated alike: not trained with frozen ones, say.
    """

    def __init__(self, name: str, parameters: list[Parameter], inner: Unit, ranks: int) -> None:
        super().__init__(name, inner.layer, ranks, inner.dtype, inner.meter, parameters)
        self.inner = inner
        self.wrapped_inner: ZeroStage | None = None  # Stays None if the inner unit has no parameters left.

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, Cache]:
        return (self.wrapped_inner or self.inner).forward(x, context)

    def backward(self, dy: Array | None, cache: Cache) -> Array | None:
        return (self.wrapped_inner or self.inner).backward(dy, cache)


def unit_for(
    name: str, layer: Layer, parameters: list[Parameter], ranks: int, dtype: DType, meter: Meter
) -> Unit:
    """A unit for these parameters of the layer. If only some are frozen, it holds the others, around theirs."""
    frozen, trained = [p for p in parameters if p.frozen], [p for p in parameters if not p.frozen]
    unit = Unit(name, layer, ranks, dtype, meter, frozen or trained)
    return OuterUnit(name, trained, unit, ranks) if frozen and trained else unit


def with_inner(outer: ZeroStage) -> list[ZeroStage]:
    """A wrapped unit and those that run inside it, outermost first."""
    inner = outer.unit.wrapped_inner if isinstance(outer.unit, OuterUnit) else None
    return [outer, *with_inner(inner)] if inner else [outer]

"""Weights that several units share, such as an embedding that is also the head.

Each of those units gets a copy with a flat buffer of its own, so that all copies are sharded alike. A copy
collects its own unit's gradient. Once the ranks' sums are in, the copies' shards are added, G = G₁ + G₂ + …,
and every copy makes the same update. So they stay equal, and no weight is ever sent from one to another.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from minitrain.comm import Communicator
from minitrain.comm.messages import Message
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.layer import Context
from minitrain.nn.parameter import Parameter
from minitrain.parallel.unit import Unit
from minitrain.parallel.zero_stage import Stage


class TiedCopy(Unit):
    """A unit around another, to which it lends its copy of the `tied` parameters while that computes."""

    def __init__(
        self, tied: list[Parameter], inner: Unit, ranks: int, is_first: bool, homes: set[int]
    ) -> None:
        name = f"{tied[0].name} in {inner.name}"
        super().__init__(name, inner.layer, ranks, inner.dtype, inner.meter, [copy.copy(p) for p in tied])
        self.tied = tied
        self.is_first = is_first
        self.homes = homes  # The pipeline stages that have a copy.
        self.inner = inner
        self.inner_stage: Stage | None = None  # Stays None if all of the inner unit's weights are tied.

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, Cache]:
        with self._lending("data"):
            return (self.inner_stage or self.inner).forward(x, context)

    def backward(self, dy: Array | None, cache: Cache) -> Array | None:
        with self._lending("data"), self._lending("grad"):
            return (self.inner_stage or self.inner).backward(dy, cache)

    @contextmanager
    def _lending(self, attribute: str) -> Iterator[None]:
        for parameter, own in zip(self.tied, self.layout.parameters, strict=True):
            setattr(parameter, attribute, getattr(own, attribute))
        yield
        for parameter in self.tied:
            delattr(parameter, attribute)


def staged(unit: Unit, make_stage: Callable[[Unit], Stage]) -> Stage:
    """The unit in a stage, and likewise the units inside it."""
    if isinstance(unit, TiedCopy) and unit.inner.layout.parameters:
        unit.inner_stage = staged(unit.inner, make_stage)
    return make_stage(unit)


def with_inner(stage: Stage) -> list[Stage]:
    inner = stage.unit.inner_stage if isinstance(stage.unit, TiedCopy) else None
    return [stage, *with_inner(inner)] if inner else [stage]


def is_first_copy(unit: Unit) -> bool:
    return not isinstance(unit, TiedCopy) or unit.is_first


def add_tied_gradients(stages: Sequence[Stage], pipeline: Communicator) -> None:
    """Give every copy the sum of all copies' gradients, added in the model's order."""
    copies: dict[str, list[Array]] = {}
    homes: dict[str, set[int]] = {}
    for stage in stages:
        if isinstance(unit := stage.unit, TiedCopy):
            copies.setdefault(unit.tied[0].name, []).append(stage.gradients)
            homes[unit.tied[0].name] = unit.homes
    for name, own in sorted(copies.items()):
        total, *others = (
            gradient
            for home in sorted(homes[name])
            for gradient in (own if home == pipeline.rank else _swapped(own, home, pipeline))
        )
        for gradient in others:
            total += gradient
        for gradient in own:
            gradient[...] = total


def _swapped(own: list[Array], home: int, pipeline: Communicator) -> Array:
    pipeline.start_send(Message(np.stack(own)), home)
    theirs = pipeline.receive_message(home)
    pipeline.finish_sends()
    assert theirs.array is not None
    return theirs.array

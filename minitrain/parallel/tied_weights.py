"""Weights that several units share, such as an embedding that is also the head.

Each of those units gets a copy with a flat buffer of its own, so that all copies are sharded alike. A copy
collects its own unit's gradient. Once the ranks' sums are in, the copies' shards are added, G = G₁ + G₂ + …,
and every copy makes the same update. So they stay equal, and no weight is ever sent from one to another.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from minitrain.comm import Communicator
from minitrain.comm.messages import Message
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.nn.parameter import Parameter
from minitrain.parallel.sharded_model import OuterUnit
from minitrain.parallel.unit import Unit
from minitrain.parallel.zero_stage import ZeroStage


class TiedCopy(OuterUnit):
    """Lends its copy of the `tied` parameters to the inner unit while that computes."""

    def __init__(
        self, tied: list[Parameter], inner: Unit, ranks: int, is_first: bool, homes: list[int]
    ) -> None:
        super().__init__(f"{tied[0].name} in {inner.name}", [copy.copy(p) for p in tied], inner, ranks)
        self.tied = tied
        self.is_first = is_first
        self.homes = homes  # The pipeline rank of each copy, in the model's order.

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, Cache]:
        with self._lending("data"):
            return super().forward(x, context)

    def backward(self, dy: Array | None, cache: Cache) -> Array | None:
        with self._lending("data"), self._lending("grad"):
            return super().backward(dy, cache)

    @contextmanager
    def _lending(self, attribute: str) -> Iterator[None]:
        for parameter, own in zip(self.tied, self.layout.parameters, strict=True):
            setattr(parameter, attribute, getattr(own, attribute))
        yield
        for parameter in self.tied:
            delattr(parameter, attribute)


def is_first_copy(unit: Unit) -> bool:
    return not isinstance(unit, TiedCopy) or unit.is_first


def add_tied_gradients(units: Sequence[ZeroStage], pipeline: Communicator) -> None:
    """Give every copy the sum of all copies' gradients, added in the model's order."""
    copies: dict[str, list[Array]] = {}
    homes: dict[str, list[int]] = {}
    for zero_stage in units:
        if isinstance(unit := zero_stage.unit, TiedCopy) and not unit.frozen:
            copies.setdefault(unit.tied[0].name, []).append(zero_stage.gradients)
            homes[unit.tied[0].name] = unit.homes
    for name, own in sorted(copies.items()):
        by_rank = {
            home: iter(own if home == pipeline.rank else _swapped(own, home, pipeline))
            for home in sorted(set(homes[name]))
        }
        total, *others = (next(by_rank[home]) for home in homes[name])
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

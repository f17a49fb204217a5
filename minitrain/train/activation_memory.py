"""What one rank of a mesh will keep for backward. The check before a run and the planner both ask here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.engine.grouping import ChainLink, chain_of
from minitrain.engine.placement import place
from minitrain.meter.activations import Footprint, footprints
from minitrain.nn.arrays import Array, DType
from minitrain.parallel.slicing import Slicing


@dataclass(frozen=True)
class _Unconnected:
    """A tensor-parallel group for a rank that is alone: its collectives give zeros of the right shape."""

    size: int
    rank: int = 0

    def all_reduce(self, x: Array, out: Array | None = None, *, op: str = "sum") -> Array:
        return x

    def all_to_all(self, x: Array) -> Array:
        return x

    def all_gather(self, shard: Array, out: Array) -> Array:
        out.fill(0)
        return out


def split_chain(model: nn.Layer, slices: int, tp_size: int) -> list[ChainLink]:
    """The links of a prepared model, as the first of `tp_size` tensor-parallel ranks has them."""
    slicing = Slicing(slices, tp_size, cast(Communicator, _Unconnected(tp_size)))
    return chain_of(place(model, slicing, 1, 0).model if slices > 1 else model)


def footprints_by_name(
    links: list[ChainLink], example: Array, dtype: DType, elements: Callable[[Array], float] = np.size
) -> dict[str, Footprint]:
    found = footprints((link.layer for link in links), example, dtype, elements)
    return dict(zip((link.name for link in links), found, strict=True))


def in_flight(schedule: str, stage: int, stages: int, rounds: int) -> int:
    """The micro-batches that a stage holds at once: those that it runs before its first backward pass."""
    return rounds if schedule == "gpipe" and stages > 1 else min(stages - stage, rounds)

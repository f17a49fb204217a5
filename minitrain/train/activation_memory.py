"""What one rank of a mesh will keep for backward. The check before a run and the planner both ask here."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import cast

import numpy as np

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.engine.grouping import ChainLink, chain_of
from minitrain.engine.placement import place
from minitrain.engine.scheduling import PipelinePlan
from minitrain.engine.split_window import SplitWindow, has_tokens
from minitrain.meter.activations import Buffers, Footprint
from minitrain.meter.meter import owner_of
from minitrain.nn.arrays import Array, DType, arrays_in
from minitrain.nn.kernels.half import is_half
from minitrain.nn.mixed_precision import with_storage
from minitrain.parallel.schedules import most_held
from minitrain.parallel.slicing import Slicing
from minitrain.train.settings import Settings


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
    return chain_of(place(model, slicing, [0], 0).model if slices > 1 else model)


def footprints_by_name(
    links: list[ChainLink],
    x: Array,
    dtype: DType,
    elements: Callable[[Array], float] = np.size,
    context: nn.Context | None = None,
) -> dict[str, Footprint]:
    """Run one example `x` through copies of the layers, with activations stored as `dtype`."""
    numbers, known, found = count(), dict[int, int](), {}

    def buffers(value: object) -> Buffers:
        sizes: Buffers = {}
        for array in arrays_in(value):
            if array.ndim > 1:  # A vector is a statistic of the whole micro-batch, and does not grow with it.
                owner = owner_of(array)
                sizes[known.setdefault(id(owner), next(numbers))] = elements(owner) * owner.itemsize
        return sizes

    for link in links:
        with np.errstate(all="ignore"):
            y, cache = with_storage(_with_zeros(link.layer, dtype), dtype).forward(x, context or nn.Context())
        found[link.name] = Footprint(buffers(x), buffers(cache), buffers(y))
        # Only y lives on, and the others' ids may be used again.
        known = {key: known[key] for array in arrays_in(y) if (key := id(owner_of(array))) in known}
        x = y
    return found


def share_of_window(example: Array, settings: Settings) -> tuple[Array, nn.Context]:
    """As many tokens as a context rank has, and a Context in which attention keeps what it does in a ring."""
    if settings.block_count == 1 or not has_tokens(example):
        return example, nn.Context()
    own = example[:, : example.shape[1] // settings.cp_size].copy()
    window = SplitWindow(cast(Communicator, _Unconnected(1)), 1, own, nn.Context())
    return own, window.own_context(nn.Context())


def in_flight(settings: Settings, rounds: int) -> list[float]:
    """By pipeline rank: the most micro-batches whose activations it holds in a step of so many `rounds`."""
    plan = PipelinePlan(settings.pipeline, settings.pp_size, settings.virtual_stages)
    return [most_held(own) for own in plan.instructions(rounds)]


def _with_zeros(layer: nn.Layer, dtype: DType) -> nn.Layer:
    """A copy whose weights are zeros. They take no memory, since nothing writes to them."""
    stand_ins = {}
    for parameter in layer.named_parameters().values():
        stand_in = stand_ins[id(parameter)] = copy.copy(parameter)
        stand_in.data = np.zeros(parameter.shape, np.float32 if is_half(dtype) else dtype)
    return copy.deepcopy(layer, stand_ins)

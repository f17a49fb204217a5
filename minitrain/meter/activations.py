"""What a model will keep for backward, found by running one example through it, a layer at a time.

Activations grow in step with the micro-batch, so one example tells the size for any number.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from minitrain import nn
from minitrain.meter.meter import owner_of
from minitrain.nn.arrays import Array, DType, arrays_in
from minitrain.nn.containers import recomputed_runs
from minitrain.nn.kernels.half import is_half
from minitrain.nn.mixed_precision import with_storage

# Bytes per example, by the number of the buffer. A ReLU's output is the next layer's input, and in a union of
# these it counts once.
Buffers = dict[Hashable, float]


@dataclass(frozen=True)
class Footprint:
    """Of one layer of the chain."""

    input: Buffers
    kept: Buffers
    output: Buffers

    def copy(self, mark: Hashable) -> "Footprint":
        """Of another layer like this one, which has buffers of its own."""
        parts: list[Buffers] = [
            {(mark, key): size for key, size in part.items()} for part in vars(self).values()
        ]
        return Footprint(*parts)


@dataclass(frozen=True)
class Activations:
    """Bytes per example."""

    kept: float  # From forward until backward.
    recomputed: float  # The most that recomputation adds to that, during backward.
    in_evaluation: float  # A unit's caches live until it returns, even where nobody wants them.
    largest: float  # The largest single array, of which a layer's temporaries are a few.


def footprints(
    layers: Iterable[nn.Layer],
    x: Array,
    dtype: DType,
    elements: Callable[[Array], float] = np.size,
    context: nn.Context | None = None,
) -> list[Footprint]:
    """For one example `x`, with activations stored as `dtype`. The layers and their weights are not touched."""
    numbers, known, found = count(), dict[int, int](), []

    def buffers(value: object) -> Buffers:
        sizes: Buffers = {}
        for array in arrays_in(value):
            if array.ndim > 1:  # A vector is a statistic of the whole micro-batch, and does not grow with it.
                owner = owner_of(array)
                sizes[known.setdefault(id(owner), next(numbers))] = elements(owner) * owner.itemsize
        return sizes

    for layer in layers:
        with np.errstate(all="ignore"):
            y, cache = with_storage(_with_zeros(layer, dtype), dtype).forward(x, context or nn.Context())
        found.append(Footprint(buffers(x), buffers(cache), buffers(y)))
        # Only y lives on, and the others' ids may be used again.
        known = {key: known[key] for array in arrays_in(y) if (key := id(owner_of(array))) in known}
        x = y
    return found


def activations(units: Sequence[Sequence[Footprint]], recompute: bool) -> Activations:
    """Of the layers that one rank runs, grouped as they are into units."""
    layers = [layer for unit in units for layer in unit]
    largest = max((size for layer in layers for size in (layer.kept | layer.output).values()), default=0)
    if not recompute:
        by_unit = [_union(layer.kept for layer in unit) for unit in units]
        return Activations(_total(_union(by_unit)), 0, max(map(_total, by_unit), default=0), largest)

    # Each run of layers keeps its input, and is run again in its backward.
    inputs: Buffers = {}
    peak = longest = 0.0
    for unit in units:
        runs = recomputed_runs(unit)
        inputs |= _union(run[0].input for run in runs)
        for run in runs:
            again = _total(_union([run[0].input, *(layer.kept for layer in run)])) - _total(run[0].input)
            peak, longest = max(peak, _total(inputs) + again), max(longest, again)
    return Activations(_total(inputs), peak - _total(inputs), longest, largest)


def _with_zeros(layer: nn.Layer, dtype: DType) -> nn.Layer:
    """A copy whose weights are zeros. They take no memory, since nothing writes to them."""
    stand_ins = {}
    for parameter in layer.named_parameters().values():
        stand_in = stand_ins[id(parameter)] = copy.copy(parameter)
        stand_in.data = np.zeros(parameter.shape, np.float32 if is_half(dtype) else dtype)
    return copy.deepcopy(layer, stand_ins)


def _union(parts: Iterable[Buffers]) -> Buffers:
    return {number: size for part in parts for number, size in part.items()}


def _total(buffers: Buffers) -> float:
    return sum(buffers.values())

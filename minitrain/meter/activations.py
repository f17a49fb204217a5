"""What a model will keep for backward, added up from what each layer keeps of one example.

Activations grow in step with the micro-batch, so one example tells the size for any number.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from minitrain.nn.containers import recomputed_runs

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


def _union(parts: Iterable[Buffers]) -> Buffers:
    return {number: size for part in parts for number, size in part.items()}


def _total(buffers: Buffers) -> float:
    return sum(buffers.values())

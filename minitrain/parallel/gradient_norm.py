"""A sum of squares whose bits do not depend on how the values are cut into shards.

A floating-point sum depends on its grouping, even in float64, and clipping would carry that into every
weight. Integers add exactly. So the ranks agree on the largest magnitude, scale each square by the same
power of two, and add them as 60-bit fixed-point numbers, in two halves of 30 bits.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array

_HALF_BITS = 30


def largest_magnitude(pieces: Iterable[Array], comm: Communicator) -> float:
    """max |v| over every rank's pieces; infinite if any value is infinite or NaN."""
    largest = 0.0
    for piece in pieces:
        magnitude = float(np.abs(piece).max())
        largest = math.inf if math.isnan(magnitude) else max(largest, magnitude)
    return float(comm.all_reduce(np.array([largest]), op="max")[0])


def sum_of_squares(pieces: Callable[[], Iterable[Array]], comm: Communicator) -> float:
    """Σ v² over every rank's `pieces()`, which are flat, not empty, and hold each value exactly once."""
    largest = largest_magnitude(pieces(), comm)
    if not math.isfinite(largest * largest):
        return math.inf
    shift = _HALF_BITS // 2 - max(math.frexp(largest)[1], -1000)  # Brings every square below 2³⁰.
    halves = np.zeros(2, np.int64)
    for piece in pieces():
        squares = np.square(piece.astype(np.float64) * 2.0**shift)
        integer = np.floor(squares)
        fraction = np.rint((squares - integer) * 2.0**_HALF_BITS)
        halves += integer.sum(dtype=np.int64), fraction.sum(dtype=np.int64)
    high, low = (int(half) for half in comm.all_reduce(halves))
    return float(np.ldexp(float((high << _HALF_BITS) + low), -2 * shift - _HALF_BITS))

"""A few numbers that stand for a tensor, and that add up over its parts, however it is cut.

Each place along each axis has a random key, and an element's key is the product of its places' keys. A part that
knows its places in the whole tensor therefore gives its own terms of the whole tensor's sums.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from minitrain.nn.arrays import Array
from minitrain.randomness import STRIDE, mix

_PROJECTIONS = 4


@dataclass(frozen=True)
class Fingerprint:
    """That of zeros is `Fingerprint()`."""

    # Σ key · bit pattern, modulo 2⁶⁴. Integers add exactly, so this says "equal" or "not equal".
    bits: int = 0
    # Σ key · value, for real keys of about ±1. These are linear, so they say by how much two tensors differ.
    projections: tuple[float, ...] = (0.0,) * _PROJECTIONS
    squares: float = 0.0  # Σ value²

    @property
    def norm(self) -> float:
        return math.sqrt(self.squares)

    def __add__(self, other: "Fingerprint") -> "Fingerprint":
        """Of two parts together. For two terms of a sum, only the projections are those of the sum."""
        projections = tuple(a + b for a, b in zip(self.projections, other.projections, strict=True))
        return Fingerprint((self.bits + other.bits) % 2**64, projections, self.squares + other.squares)

    def times(self, factor: float) -> "Fingerprint":
        """Without the bits, which are not linear."""
        return Fingerprint(0, tuple(factor * p for p in self.projections), factor * factor * self.squares)

    def distance(self, other: "Fingerprint") -> float:
        """An estimate of ‖a − b‖, usually within a factor of two."""
        return math.dist(self.projections, other.projections) / math.sqrt(_PROJECTIONS)


def fingerprint(x: Array, places: Mapping[int, Array] | None = None) -> Fingerprint:
    """If x is a part, `places[axis]` says where in the whole tensor it lies along that axis."""
    with np.errstate(all="ignore"):
        values = np.atleast_1d(x).astype(np.float64, order="C")
        values += 0.0  # −0 becomes 0: a sum over ranks may change the sign of a zero, and nothing else.
        if math.isnan(squares := float(np.vdot(values, values))):
            values[np.isnan(values)] = np.nan  # There are many bit patterns for it.
        bits = values.view(np.uint64) >> 32
        bits ^= values.view(np.uint64)
        for axis in reversed(range(dimensions := values.ndim)):
            own = np.asarray((places or {}).get(axis, np.arange(bits.shape[-1])), np.uint64)
            integers, reals = _keys(axis, own.tobytes())
            bits = bits @ integers
            values = values @ reals if axis == dimensions - 1 else (values * reals).sum(axis=-2)
    return Fingerprint(int(bits), tuple(values.tolist()), squares)


@lru_cache(maxsize=64)
def _keys(axis: int, places: bytes) -> tuple[Array, Array]:
    """For each place an odd integer, and four reals between ½ and 1½ in size."""
    z = mix((np.frombuffer(places, np.uint64) + np.uint64((axis + 1) << 56)) * STRIDE)
    uniform = z.view(np.int16).reshape(-1, _PROJECTIONS) / 2**15
    return z | 1, uniform + np.copysign(0.5, uniform)

"""Initialisers: functions of a random generator and a shape."""

from collections.abc import Callable

import numpy as np

from minitrain.nn.arrays import Array

Initializer = Callable[[np.random.Generator, tuple[int, ...]], Array]


def constant(value: float) -> Initializer:
    return lambda rng, shape: np.full(shape, float(value))


def uniform(bound: float) -> Initializer:
    """U(−bound, bound)."""
    return lambda rng, shape: rng.uniform(-bound, bound, shape)


def normal(std: float) -> Initializer:
    return lambda rng, shape: rng.normal(0.0, std, shape)


def truncated_normal(std: float, *, rescale: bool = False) -> Initializer:
    """A normal cut at ±2σ. Cutting narrows it; `rescale` widens it again so that its deviation is `std`."""
    deviation_after_cut = 0.87962566103423978

    def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        values = rng.standard_normal(shape)
        while (outside := np.abs(values) > 2).any():
            values[outside] = rng.standard_normal(np.count_nonzero(outside))
        values *= std / deviation_after_cut if rescale else std
        return values

    return draw

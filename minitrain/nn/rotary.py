"""Rotary positions (Su et al., 2021): turn each pair of a head's columns by an angle that grows with the position.

If a query is turned by mω and a key by nω, their product depends only on m − n. So attention sees how far apart
two tokens are, and the model needs no table of positions.
"""

import numpy as np

from minitrain.nn.arrays import Array

# Llama 3's factor, low_freq_factor, high_freq_factor, and the context that the model was first trained on.
Scaling = tuple[float, float, float, int]


def frequencies(depth: int, theta: float, scaling: Scaling | None = None) -> Array:
    """ωᵢ = θ^(−2i/D), the angle per position of pair i: (D/2,).

    To reach a longer context, `scaling` slows down by `factor` the pairs that turned fewer than `low` times within
    the first one. It keeps those that turned more than `high` times, and blends the two in between.
    """
    omega: Array = theta ** (-np.arange(0, depth, 2) / depth)
    if scaling is not None:
        factor, low, high, first_context = scaling
        turns = omega * first_context / (2 * np.pi)
        omega *= np.interp(turns, [low, high], [1 / factor, 1])
    return omega


def rotate(x: Array, angles: Array) -> Array:
    """(a, b) → (a cos − b sin, a sin + b cos), for x (…, D) as [a | b] and angles (…, D/2).

    Column i is paired with column i + D/2, as in Hugging Face's transformers. A rotation's transpose is its
    inverse, so the backward pass is rotate(dy, −angles).
    """
    a, b = np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)

"""Rotary positions (Su et al., 2021): turn each pair of a head's columns by an angle that grows with the position.

If a query is turned by mω and a key by nω, their product depends only on m − n. So attention sees how far apart
two tokens are, and the model needs no table of positions.
"""

from functools import lru_cache

import numpy as np

from minitrain.nn.arrays import Array, DType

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


def cos_and_sin(
    positions: Array, depth: int, theta: float, scaling: Scaling | None, dtype: DType
) -> tuple[Array, Array]:
    """[cos | cos] and [−sin | sin] of the angles position · ω: positions (…) → two (…, D)."""
    length = 1 << int(positions.max(initial=0)).bit_length()  # A power of two, so that few tables are made.
    cos, sin = _tables(length, depth, theta, scaling and tuple(scaling), dtype)
    return cos[positions], sin[positions]


@lru_cache(maxsize=4)
def _tables(
    length: int, depth: int, theta: float, scaling: Scaling | None, dtype: DType
) -> tuple[Array, Array]:
    """The angles are in float64, since float32 is too coarse for a far position."""
    angles = np.arange(length)[:, None] * frequencies(depth, theta, scaling)
    cos, sin = np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)
    return np.hstack([cos, cos]), np.hstack([-sin, sin])


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    """[a | b] → [a cos − b sin | b cos + a sin] = [a | b]·[cos | cos] + [b | a]·[−sin | sin], for x (…, D).

    Column i is paired with column i + D/2, as in Hugging Face's transformers. A rotation's transpose is its
    inverse, so the backward pass is rotate(dy, cos, −sin).
    """
    swapped = x.reshape(-1, 2, x.shape[-1] // 2).take([1, 0], axis=1).reshape(x.shape)
    swapped *= sin
    swapped += x * cos
    return swapped

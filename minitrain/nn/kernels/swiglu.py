"""SwiGLU and its slopes in one sweep, in place, on blocks of rows that stay in the processor's cache."""

import numpy as np

from minitrain.nn.arrays import Array

_BLOCK = 1 << 15


def swiglu_and_slopes(x: Array) -> tuple[Array, Array]:
    """x (…, 2F) as [gate | up] → y (…, F), and ∂y/∂gate above ∂y/∂up, (…, 2, F)."""
    features, odd = divmod(x.shape[-1], 2)
    if odd or not features:
        raise ValueError(f"SwiGLU needs [gate | up], two equal halves, but got {x.shape[-1]} columns")
    halves = x.reshape(-1, 2, features).astype(np.result_type(x, 0.5), copy=False)
    y, slopes = np.empty((len(halves), features), halves.dtype), np.empty(halves.shape, halves.dtype)
    rows = max(_BLOCK // features, 1)
    with np.errstate(over="ignore"):  # Far to the left exp is infinite, and the sigmoid is rightly 0.
        for start in range(0, len(halves), rows):
            block = slice(start, start + rows)
            _fill(halves[block], y[block], slopes[block])
    return y.reshape(*x.shape[:-1], features), slopes.reshape(*x.shape[:-1], 2, features)


def _fill(halves: Array, y: Array, slopes: Array) -> None:
    """NumPy is several times quicker on contiguous arrays, so each half is copied out once and in once."""
    silu, up = halves[:, 0].copy(), halves[:, 1].copy()
    s = np.negative(silu)
    np.exp(s, out=s)
    s += 1
    np.divide(1, s, out=s)
    silu *= s
    slopes[:, 1] = silu
    np.multiply(silu, up, out=y)
    up -= y  # up·(s + silu·(1 − s)) = y + s·(up − y)
    up *= s
    up += y
    slopes[:, 0] = up

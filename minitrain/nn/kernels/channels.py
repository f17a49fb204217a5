"""Sums and broadcasts for arrays whose last axis is short.

NumPy's inner loop runs along the last axis, so with 16 channels it spends its time starting loops.
The per-channel helpers give it whole image rows to work on instead, which is several times faster.
"""

import numpy as np

from minitrain.nn.arrays import Array


def _rows(x: Array) -> Array:
    """(N, H, W, C) as (N·H, W·C); anything else as (…, C)."""
    return x.reshape(-1, x.shape[2] * x.shape[3] if x.ndim == 4 else x.shape[-1])


def _fold(row: Array, channels: int) -> Array:
    totals: Array = row.reshape(-1, channels).sum(axis=0)
    return totals


def channel_sum(x: Array) -> Array:
    """Σ x over all axes but the last: (…, C) → (C,)."""
    rows = _rows(x)
    return _fold(np.ones(len(rows), x.dtype) @ rows, x.shape[-1])


def channel_dot(a: Array, b: Array) -> Array:
    """Σ a·b over all axes but the last: two (…, C) → (C,)."""
    return _fold(np.einsum("ij,ij->j", _rows(a), _rows(b)), a.shape[-1])


def per_channel(values: Array, x: Array) -> Array:
    """`values` (C,), repeated over one example of x so that it broadcasts quickly."""
    repeated = np.empty(x.shape[1:], values.dtype)
    repeated[...] = values
    return repeated


def row_sum(x: Array) -> Array:
    """Σ x along the last axis: (…, C) → (…, 1). For short rows, einsum is twice as quick as `sum`."""
    totals: Array = np.einsum("...i->...", x)[..., None]
    return totals


def row_max(x: Array) -> Array:
    """max x along the last axis: (…, C) → (…, 1). For short rows, reduceat is twice as quick as `max`."""
    starts = np.arange(0, x.size, x.shape[-1])
    return np.maximum.reduceat(x.reshape(-1), starts).reshape(*x.shape[:-1], 1)


def row_dot(a: Array, b: Array) -> Array:
    """Σ a·b along the last axis: two (…, C) → (…, 1)."""
    totals: Array = np.einsum("...i,...i->...", a, b)[..., None]
    return totals

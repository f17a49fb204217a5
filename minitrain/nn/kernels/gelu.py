"""GELU and its slope in one sweep. Written out plainly, the two take a sixth of a small GPT's step.

½(1 + tanh u) is the sigmoid of 2u, and NumPy's exp is twice as quick as its tanh. The rest is done in place,
on blocks that stay in the processor's cache.
"""

import math

import numpy as np

from minitrain.nn.arrays import Array

_A, _B = math.sqrt(2 / math.pi), 0.044715
_BLOCK = 1 << 16


def gelu_and_slope(x: Array) -> tuple[Array, Array]:
    """y = x·s and dy/dx = s + y(1 − s)·2a(1 + 3bx²), with s = 1 / (1 + exp(−2a(x + bx³)))."""
    flat = x.reshape(-1).astype(np.result_type(x, 0.5), copy=False)
    y, slope = np.empty_like(flat), np.empty_like(flat)
    with np.errstate(over="ignore"):  # Far to the left exp is infinite, and s is rightly 0.
        for start in range(0, len(flat), _BLOCK):
            block = slice(start, start + _BLOCK)
            _fill(flat[block], y[block], slope[block])
    return y.reshape(x.shape), slope.reshape(x.shape)


def _fill(x: Array, y: Array, slope: Array) -> None:
    square = np.square(x)
    s = square * (-2 * _A * _B)
    s -= 2 * _A
    s *= x
    np.exp(s, out=s)
    s += 1
    np.divide(1, s, out=s)
    np.multiply(x, s, out=y)
    square *= 6 * _A * _B
    square += 2 * _A
    np.subtract(1, s, out=slope)
    slope *= y
    slope *= square
    slope += s

"""Conversions between the 16-bit floats that are stored and the 32-bit floats that are computed with.

The results are exactly those of `astype`. But NumPy converts float16 one value at a time, and is some 25
times slower again on values that become subnormal, as most gradients do; these use whole-array operations.
"""

from functools import cache

import numpy as np

from minitrain.nn.arrays import Array, DType

_BLOCK = 1 << 15  # Elements whose temporaries stay in the cache.
_EXPONENT, _SMALLEST_NORMAL, _FIRST_TO_OVERFLOW = 0x7F800000, 0x38800000, 0x477FF000  # As float32 bits.


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


@cache
def _every_float16() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def widen(x: Array) -> Array:
    """A 16-bit float array as float32; any other array as it is."""
    if x.dtype != np.float16:
        return x.astype(np.float32) if is_half(x.dtype) else x
    wide = np.empty(x.shape, np.float32)
    source, target = x.reshape(-1).view(np.uint16), wide.reshape(-1)
    for start in range(0, x.size, _BLOCK):
        _every_float16().take(source[start : start + _BLOCK], out=target[start : start + _BLOCK], mode="wrap")
    return wide


def narrow(x: Array, dtype: DType) -> Array:
    """x rounded to the nearest value of `dtype`, ties to even."""
    if x.dtype != np.float32 or dtype != np.float16:
        return x.astype(dtype, copy=False)
    result = np.empty(x.shape, np.float16)
    source, target = x.reshape(-1), result.reshape(-1)
    for start in range(0, x.size, _BLOCK):
        _round_to_float16(source[start : start + _BLOCK], target[start : start + _BLOCK])
    return result


def _round_to_float16(x: Array, out: Array) -> None:
    """Let the adder round: in |x| + 2¹³·2ᵉ, with e the exponent of x, the last place is float16's."""
    bits = x.view(np.uint32)
    magnitude = bits & 0x7FFFFFFF
    if magnitude.max() >= _FIRST_TO_OVERFLOW:  # Rare, so leave infinities and NaN to NumPy.
        out[...] = x
        return
    exponent = (magnitude & _EXPONENT).clip(np.uint32(_SMALLEST_NORMAL), np.uint32(_EXPONENT))
    exponent += 13 << 23
    rounded = magnitude.view(np.float32)
    rounded += exponent.view(np.float32)  # Its low 16 bits now count float16 steps.
    exponent -= _SMALLEST_NORMAL + (13 << 23)
    exponent >>= 13
    magnitude += exponent
    sign = np.right_shift(bits, 16, out=exponent)
    sign &= 0x8000
    magnitude |= sign
    out.view(np.uint16)[...] = magnitude

"""Conversions between the 16-bit floats that are stored and the 32-bit floats that are computed with.

The results are exactly those of `astype`. But NumPy converts float16 one value at a time, and is some 25
times slower again on values that become subnormal, as most gradients do; these use whole-array operations.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from minitrain.nn.arrays import Array, DType

_BLOCK = 1 << 17  # Elements whose temporaries stay in the cache.
# Exponent fields of float32: that of float16's smallest normal number, 2⁻¹⁴, and of its largest power of two.
_LOWEST, _HIGHEST = 113, 142


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


@cache
def _every_float16() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def widen(x: Array) -> Array:
    """A 16-bit float array as float32; any other array as it is."""
    if x.dtype != np.float16:
        return x.astype(np.float32) if is_half(x.dtype) else x
    return _by_blocks(_unpack, x, np.float32)


def narrow(x: Array, dtype: DType) -> Array:
    """x rounded to the nearest value of `dtype`, ties to even."""
    if x.dtype != np.float32 or dtype != np.float16:
        return x.astype(dtype, copy=False)
    return _by_blocks(_pack, x, np.float16)


def rounded(x: Array, dtype: DType) -> Array:
    """`widen(narrow(x, dtype))`, but for the sign of a zero, in a quarter of the time."""
    if x.dtype != np.float32 or dtype != np.float16:
        return widen(narrow(x, dtype))
    return _by_blocks(_round, x, np.float32)


def positive_part(x: Array) -> Array:
    """max(x, 0) for 16-bit floats. Read as integers, only negative numbers lie at or below −∞."""
    bits = x.view(np.int16)
    kept: Array = bits * (bits > np.array(-np.inf, x.dtype).view(np.int16))
    return kept.view(x.dtype)


def where_positive(y: Array, values: Array) -> Array:
    """`values` where the 16-bit y is above 0, and 0 elsewhere."""
    kept: Array = values.view(f"i{values.itemsize}") * (y.view(np.int16) > 0)
    return kept.view(values.dtype)


def _by_blocks(convert: Callable[[Array, Array], object], x: Array, dtype: type) -> Array:
    result: Array = np.empty(x.shape, dtype)
    source, target = x.reshape(-1), result.reshape(-1)
    for start in range(0, x.size, _BLOCK):
        convert(source[start : start + _BLOCK], target[start : start + _BLOCK])
    return result


def _unpack(x: Array, out: Array) -> None:
    """Shifted into a float32's places, a float16's bits read as its value times 2⁻¹¹².

    That is wrong for infinities and NaN, and on Intel's processors slow for subnormals. A table does those.
    """
    signed, unsigned = x.view(np.int16), x.view(np.uint16)
    # A sample will do: only time is at stake.
    has_subnormals = ((unsigned[::499] & 0x7FFF) - 1 < 0x3FF).any()
    if has_subnormals or signed.max() >= 0x7C00 or unsigned.max() >= 0xFC00:
        _every_float16().take(unsigned, out=out, mode="wrap")
        return
    bits = out.view(np.int32)
    bits[...] = signed
    bits <<= 13
    bits &= ~0x70000000  # The sign's three extra copies.
    out *= 2.0**112


def _round(x: Array, out: Array) -> None:
    """Let the adder round: in x + 1.5·2¹³·2ᵉ, with e the exponent of x, the last place is float16's."""
    big = x.view(np.uint32) & 0x7F800000
    if big.max() >= _HIGHEST << 23:  # Rare, so leave what may overflow, and NaN, to NumPy.
        out[...] = x.astype(np.float16)
        return
    np.maximum(big, _filled(_LOWEST << 23)[: len(x)], out=big)
    big += (13 << 23) + (1 << 22)
    np.add(x, big.view(np.float32), out=out)
    out -= big.view(np.float32)


def _pack(x: Array, out: Array) -> None:
    """As `_round`, adding ±2¹³·2ᵉ with float16's exponent field in its last places: those become the result."""
    bits = x.view(np.uint32) >> 23
    fields = bits.view(np.uint8)  # The exponent has a byte to itself, and the sign is in the next.
    if fields.max() >= _HIGHEST:
        out[...] = x
        return
    np.maximum(fields, _filled(_LOWEST)[: len(x)].view(np.uint8), out=fields)
    bits *= (1 << 23) + (1 << 10)
    bits += (13 << 23) - (_LOWEST << 10)
    total = bits.view(np.float32)
    total += x
    sign = bits >> 16
    sign &= 0x8000
    bits |= sign
    out.view(np.uint16)[...] = bits


@cache
def _filled(value: int) -> Array:
    """`np.maximum` is several times quicker with an array than with a scalar."""
    return np.full(_BLOCK, value, np.uint32)

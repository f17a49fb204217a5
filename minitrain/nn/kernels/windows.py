"""Sliding windows over NHWC images, arranged so that BLAS and NumPy's inner loop get long runs.

This is the tuned part of convolution and pooling. Two facts shape it. A patch matrix is KH·KW times the
size of its images, so it is built for a few images at a time, in one buffer that stays in the cache.
And NumPy copies short runs slowly, so a run of adjacent values is moved as one opaque element.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import as_strided

from minitrain.nn.arrays import Array

Padding = tuple[tuple[int, int], tuple[int, int]]  # (top, bottom), (left, right)

_BLOCK_BYTES = 1 << 20


def window_count(length: int, size: int, stride: int, padding: tuple[int, int] = (0, 0)) -> int:
    """How many windows fit along one axis: ⌊(length + padding − size) / stride⌋ + 1."""
    if length + sum(padding) < size:
        raise ValueError(f"a window of {size} pixels does not fit an image of {length}")
    return (length + sum(padding) - size) // stride + 1


def as_runs(x: Array) -> Array:
    """x with its last axis, which must be contiguous, fused into one element."""
    return x.view(f"V{x.shape[-1] * x.itemsize}")


def _at_offset(x: Array, i: int, j: int, stride: int, rows: int, columns: int) -> Array:
    """Pixel (i, j) of every window: a view (N, rows, columns, C)."""
    return x[:, i : i + stride * rows : stride, j : j + stride * columns : stride]


def patch_blocks(x: Array, size: int, stride: int, padding: Padding) -> Iterator[tuple[slice, Array]]:
    """Yield (images, patches): one row of size·size·C values for each output pixel of x[images].

    Each block overwrites the one before it.
    """
    count, height, width, channels = x.shape
    (top, bottom), (left, right) = padding
    rows = window_count(height, size, stride, padding[0])
    columns = window_count(width, size, stride, padding[1])
    length = size * size * channels
    block = max(1, min(count, _BLOCK_BYTES // (rows * columns * length * x.itemsize)))

    padded = np.zeros((block, top + height + bottom, left + width + right, channels), x.dtype)
    image, row, pixel, value = padded.strides
    # In NHWC, one row of a window is size·C adjacent values.
    shape = (block, rows, columns, size, size * channels)
    windows = as_strided(padded, shape, (image, stride * row, stride * pixel, row, value))
    if channels == 1:
        # Such rows are too short. Build the transposed matrix, whose runs go along the image instead.
        windows = windows.transpose(3, 4, 0, 1, 2)
        buffer = np.empty(windows.shape, x.dtype)
        patches = buffer.reshape(length, -1).T
    else:
        buffer = np.empty(shape, x.dtype)
        patches = buffer.reshape(-1, length)
    if channels > 1 or stride == 1:
        buffer, windows = as_runs(buffer), as_runs(windows)

    for start in range(0, count, block):
        images = slice(start, min(start + block, count))
        used = images.stop - start
        padded[:used, top : top + height, left : left + width] = x[images]
        buffer[...] = windows
        yield images, patches[: used * rows * columns]


def stack_windows(x: Array, size: int, stride: int) -> Array:
    """(N, H, W, C) → (size², N, OH, OW, C): each window's pixels along axis 0, in row-major order."""
    x = np.ascontiguousarray(x)
    rows, columns = window_count(x.shape[1], size, stride), window_count(x.shape[2], size, stride)
    stack = np.empty((size * size, len(x), rows, columns, x.shape[3]), x.dtype)
    for index, pixels in enumerate(stack):
        as_runs(pixels)[...] = as_runs(_at_offset(x, *divmod(index, size), stride, rows, columns))
    return stack


def unstack_windows(stack: Array, shape: tuple[int, ...], size: int, stride: int) -> Array:
    """The transpose of `stack_windows`: add every window's pixels back where they came from."""
    rows, columns = stack.shape[2:4]
    tiles_exactly = stride == size and shape[1:3] == (rows * size, columns * size)
    x = np.empty(shape, stack.dtype) if tiles_exactly else np.zeros(shape, stack.dtype)
    for index, pixels in enumerate(stack):
        target = _at_offset(x, *divmod(index, size), stride, rows, columns)
        if stride >= size:  # No two windows share a pixel, so a copy will do.
            as_runs(target)[...] = as_runs(np.ascontiguousarray(pixels))
        else:
            target += pixels
    return x

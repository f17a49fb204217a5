"""A quicker patch matrix for stride 1, where windows above each other share all but one of their rows.

Unfold along the width only, into K·C values per pixel. Row i of all the windows is then that one buffer, seen
i image rows further down: a *band*. So a convolution is K products with one kernel row each, and copies K
times its images instead of K² times. The products are also small enough for OpenBLAS to take unpacked.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import as_strided

from minitrain.nn.arrays import Array
from minitrain.nn.kernels.windows import Padding, as_runs, window_count

_BLOCK_BYTES = 450_000


def band_blocks(x: Array, size: int, padding: Padding) -> Iterator[tuple[slice, Array]]:
    """Yield (images, bands), with bands as (K, images, OH·OW, K·C). Each block overwrites the one before."""
    count, height, width, channels = x.shape
    (top, bottom), (left, right) = padding
    rows, columns = window_count(height, size, 1, padding[0]), window_count(width, size, 1, padding[1])
    per_image = (top + height + bottom) * columns * size * channels
    block = max(1, min(count, _BLOCK_BYTES // (per_image * x.itemsize)))

    padded = np.zeros((block, height, left + width + right, channels), x.dtype)
    windows = as_runs(as_strided(padded, (block, height, columns, size * channels), padded.strides))
    unfolded = np.zeros((block, top + height + bottom, columns, size * channels), x.dtype)
    inside = as_runs(unfolded[:, top : top + height])
    image, row, pixel, value = unfolded.strides
    bands = as_strided(unfolded, (size, block, rows * columns, size * channels), (row, image, pixel, value))

    for start in range(0, count, block):
        images = slice(start, min(start + block, count))
        used = images.stop - start
        padded[:used, :, left : left + width] = x[images]
        inside[...] = windows
        yield images, bands[:, :used]


def convolve(bands: Array, kernel: Array, out: Array) -> None:
    """out = Σᵢ bands[i] @ kernel[i], for a kernel (K, K, C, O) and a contiguous `out` (images, OH, OW, O)."""
    # Image by image, so that the second and third band are still in the cache.
    by_kernel_row = bands.swapaxes(0, 1) @ kernel.reshape(len(kernel), -1, kernel.shape[3])
    np.add.reduce(by_kernel_row, axis=1, out=out.reshape(len(out), -1, out.shape[3]))


def correlate(bands: Array, y: Array) -> Array:
    """patchesᵀ y, for y (images, OH, OW, O), as a kernel (K, K, C, O)."""
    by_image = bands.transpose(0, 1, 3, 2) @ y.reshape(len(y), -1, y.shape[3])
    kernel: Array = by_image.sum(axis=1).reshape(len(bands), len(bands), -1, y.shape[3])
    return kernel

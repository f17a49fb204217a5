"""Pooling over NHWC images. Windows that would reach past the edge are dropped."""

import numpy as np

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.nn.hyperparameters import plain
from minitrain.nn.kernels.windows import stack_windows, unstack_windows
from minitrain.nn.layer import Layer


class _Pool(Layer):
    def __init__(self, size: int, stride: int | None = None) -> None:
        self.size = plain(size)
        self.stride = plain(size if stride is None else stride)
        if self.size < 1 or self.stride < 1:
            raise ValueError(f"a pool's size and stride must be at least 1, not {size} and {stride}")


class MaxPool2d(_Pool):
    """The maximum of each size × size window. The stride is the size unless given."""

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """(N, H, W, C) → (N, OH, OW, C), with OH = ⌊(H − size)/stride⌋ + 1."""
        windows = stack_windows(x, self.size, self.stride)
        y = windows.max(axis=0)
        winners = windows == y
        taken = winners[0].copy()
        for winner in winners[1:]:
            winner &= ~taken
            taken |= winner
        return y, (winners, x.shape)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """Each window's dy goes to its maximum, and on a tie to the first in row-major order."""
        winners, shape = cache
        return unstack_windows(winners * dy, shape, self.size, self.stride)


class AvgPool2d(_Pool):
    """The mean of each size × size window. The stride is the size unless given."""

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """(N, H, W, C) → (N, OH, OW, C), with OH = ⌊(H − size)/stride⌋ + 1."""
        return stack_windows(x, self.size, self.stride).sum(axis=0) / self.size**2, x.shape

    def backward(self, dy: Array, cache: Cache) -> Array:
        """Each pixel of a window gets dy / size²."""
        shares = np.broadcast_to(dy / self.size**2, (self.size**2, *dy.shape))
        return unstack_windows(shares, cache, self.size, self.stride)


class GlobalAvgPool(Layer):
    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """The mean over each image: (N, H, W, C) → (N, C)."""
        return x.mean(axis=(1, 2)), x.shape

    def backward(self, dy: Array, cache: Cache) -> Array:
        """Each pixel gets dy / (H·W)."""
        _, height, width, _ = cache
        return np.broadcast_to(dy[:, None, None] / (height * width), cache).copy()

"""Residual connections (He et al., 2015)."""

import numpy as np

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.containers import Sequential
from minitrain.nn.forward_context import Context
from minitrain.nn.layer import Layer


class Residual(Layer):
    """A branch, and a shortcut around it that is the identity unless given."""

    def __init__(self, branch: Layer, shortcut: Layer | None = None) -> None:
        self.branch = branch
        self.shortcut = Sequential() if shortcut is None else shortcut

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = branch(x) + shortcut(x)."""
        with context.one_pass() as context:
            through, branch_cache = self.branch.forward(x, context)
            around, shortcut_cache = self.shortcut.forward(x, context)
        return self.add(through, around), (branch_cache, shortcut_cache)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """A sum hands dy to both paths, and x, being used twice, gets the sum of what comes back."""
        branch_cache, shortcut_cache = cache
        through, around = self.branch.backward(dy, branch_cache), self.shortcut.backward(dy, shortcut_cache)
        # Tokens have no dx.
        dx: Array = None if through is None or around is None else self.add(through, around)
        return dx

    def add(self, a: Array, b: Array) -> Array:
        total: Array = a + b
        return total


class Shortcut(Layer):
    """The parameter-free shortcut: every `stride`-th pixel, with `extra_channels` zeros on each side."""

    def __init__(self, stride: int, extra_channels: int) -> None:
        self.stride = stride
        self.extra_channels = extra_channels

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """(N, H, W, C) → (N, ⌈H/stride⌉, ⌈W/stride⌉, C + 2·extra_channels)."""
        pixels = x[:, :: self.stride, :: self.stride]
        channels = x.shape[3]
        y = np.zeros((*pixels.shape[:3], channels + 2 * self.extra_channels), x.dtype)
        y[..., self.extra_channels : self.extra_channels + channels] = pixels
        return y, x.shape

    def backward(self, dy: Array, cache: Cache) -> Array:
        """Each kept pixel gets its dy back; the skipped pixels get zero."""
        dx: Array = np.zeros(cache, dy.dtype)
        kept_channels = slice(self.extra_channels, self.extra_channels + dx.shape[3])
        dx[:, :: self.stride, :: self.stride] = dy[..., kept_channels]
        return dx

"""Elementwise nonlinearities."""

import math

import numpy as np

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.layer import Context, Layer


class ReLU(Layer):
    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = max(x, 0)."""
        y = x.clip(0, math.inf)  # Twice as fast as np.maximum with a scalar.
        return y, y  # The next layer usually keeps y anyway, so this cache is free.

    def backward(self, dy: Array, cache: Cache) -> Array:
        """dx = dy where x > 0, else 0. At exactly 0 the gradient is 0."""
        y = cache
        dx: Array = dy * (y > 0)
        return dx


class GELU(Layer):
    """The tanh form (Hendrycks and Gimpel, 2016), since NumPy has no erf."""

    _A, _B = math.sqrt(2 / math.pi), 0.044715

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = ½x(1 + t), with t = tanh(a(x + bx³)), a = √(2/π) and b = 0.044715."""
        return 0.5 * x * (1 + self._tanh(x)), x

    def backward(self, dy: Array, cache: Cache) -> Array:
        """dx = dy · (½(1 + t) + ½x(1 − t²) · a(1 + 3bx²))."""
        x, t = cache, self._tanh(cache)
        dx: Array = dy * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * self._A * (1 + 3 * self._B * x * x))
        return dx

    def _tanh(self, x: Array) -> Array:
        t: Array = np.tanh(self._A * (x + self._B * x * x * x))
        return t

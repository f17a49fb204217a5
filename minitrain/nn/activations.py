"""Nonlinearities."""

import math

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.nn.kernels.gelu import gelu_and_slope
from minitrain.nn.kernels.swiglu import swiglu_and_slopes
from minitrain.nn.layer import Layer, SplitRule


class ReLU(Layer):
    is_elementwise = True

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

    is_elementwise = True

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = ½x(1 + t), with t = tanh(a(x + bx³)), a = √(2/π) and b = 0.044715.

        The cache is the slope, ½(1 + t) + ½x(1 − t²) · a(1 + 3bx²), which shares most of y's work.
        """
        return gelu_and_slope(x)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """dx = dy · slope."""
        dx: Array = dy * cache
        return dx


class SwiGLU(Layer):
    """(…, 2F) as [gate | up] → (…, F). One half decides how much of the other gets through (Shazeer, 2020)."""

    is_tokenwise = True

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = silu(gate) · up, with silu(g) = g·s and s = sigmoid(g), whose slope is s(1 − s).

        The cache is the two slopes, (…, 2, F), which share most of y's work:

        ∂y/∂gate = up · (s + silu(gate)·(1 − s))
        ∂y/∂up   = silu(gate)
        """
        return swiglu_and_slopes(x)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """dx = [dy · ∂y/∂gate | dy · ∂y/∂up]."""
        dx: Array = dy[..., None, :] * cache
        return dx.reshape(*dy.shape[:-1], 2 * dy.shape[-1])

    def split_rule(self) -> SplitRule:
        return SplitRule(parts=2)

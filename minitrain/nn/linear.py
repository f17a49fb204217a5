"""The fully connected layer, and the reshape that feeds it."""

import math

from minitrain.nn import init
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.nn.layer import Layer, as_floats, unused_gradient
from minitrain.nn.parameter import Parameter


class Linear(Layer):
    """`weight` is (in, out) and `bias` is (out,). Both start as U(±1/√in) unless initialisers are given."""

    is_tokenwise = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        weight_init: init.Initializer | None = None,
        bias_init: init.Initializer | None = None,
    ) -> None:
        default = init.uniform(max(in_features, 1) ** -0.5)
        self.weight = Parameter((in_features, out_features), weight_init or default, torch_axes=(1, 0))
        self.bias = Parameter((out_features,), bias_init or default) if bias else None

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = x W + b, with x (N, in) and y (N, out). Further leading axes count as more rows."""
        x = as_floats(x, self.weight)
        y = x.reshape(-1, x.shape[-1]) @ self.weight.data
        if self.bias is not None:
            y += self.bias.data
        return y.reshape(*x.shape[:-1], y.shape[-1]), x

    def backward(self, dy: Array, cache: Cache) -> Array:
        """From y[n,o] = Σᵢ x[n,i] W[i,o] + b[o]:

        dW = xᵀ dy        (in, out)
        db = Σₙ dy[n]     (out,)
        dx = dy Wᵀ        (N, in)
        """
        x = cache
        x_rows, dy_rows = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
        if not self.weight.frozen:
            self.weight.grad += x_rows.T @ dy_rows
        if self.bias is not None and not self.bias.frozen:
            self.bias.grad += dy_rows.sum(axis=0)
        if not self.needs_input_gradient:
            return unused_gradient(x)
        dx: Array = dy_rows @ self.weight.data.T
        return dx.reshape(x.shape)


class Flatten(Layer):
    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """(N, …) → (N, features), in C order."""
        return x.reshape(len(x), math.prod(x.shape[1:])), x.shape

    def backward(self, dy: Array, cache: Cache) -> Array:
        """No value changed, so dx is dy in x's shape. Integers on their way to an embedding have no dy."""
        return dy if dy is None else dy.reshape(cache)

"""BatchNorm (Ioffe and Szegedy, 2015), LayerNorm (Ba et al., 2016) and RMSNorm (Zhang and Sennrich, 2019)."""

import numpy as np

from minitrain.errors import UsageError
from minitrain.nn import init
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.nn.hyperparameters import plain
from minitrain.nn.kernels.channels import channel_dot, channel_sum, per_channel, row_dot, row_sum
from minitrain.nn.layer import Layer, as_floats
from minitrain.nn.parameter import Parameter, RunningAverage


class BatchNorm(Layer):
    """Normalises each channel (the last axis) over one micro-batch. `weight` is γ and `bias` is β.

    Frameworks differ in the running statistics used for evaluation: `momentum` is the share of the old
    value, `unbiased` tracks the variance times m/(m−1), and `debias` corrects the average's start at zero.
    """

    def __init__(
        self,
        channels: int,
        *,
        momentum: float = 0.9,
        eps: float = 1e-5,
        unbiased: bool = True,
        debias: bool = False,
    ) -> None:
        self.eps = plain(eps)
        self.unbiased = unbiased
        self.weight = Parameter((channels,), init.constant(1), decay=False)
        self.bias = Parameter((channels,), init.constant(0), decay=False)
        self.running_mean = RunningAverage(channels, 0.0, momentum=momentum, debias=debias)
        self.running_var = RunningAverage(channels, 1.0, momentum=momentum, debias=debias)

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = γ·x̂ + β, with x̂ = (x − μ)/σ and σ = √(variance + eps), for x (N, C) or (N, H, W, C).

        In training, μ and the biased variance are taken over a channel's m values in x. In evaluation,
        and once `running_mean.frozen` is set, they are `running_mean.data` and `running_var.data`.
        """
        x = as_floats(x, self.weight)
        training = context.training and not self.running_mean.frozen
        m = max(x.size // x.shape[-1], 1)
        mean = channel_sum(x) / m if training else self.running_mean.data
        y = x - per_channel(mean, x)
        variance = channel_dot(y, y) / m if training else self.running_var.data
        y *= per_channel(self.weight.data / np.sqrt(variance + self.eps), x)
        y += per_channel(self.bias.data, x)
        return y, (x, mean, variance, training)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """With sums over a channel's m values:

        dβ = Σ dy
        dγ = Σ dy·x̂
        dx = γ/σ · (dy − dβ/m − x̂·dγ/m)

        The last two terms are x's influence through μ and σ, and vanish in evaluation. In training, this
        also sets `running_mean.observed` to μ, and `running_var.observed` to the variance, times m/(m−1)
        if `unbiased`: backward runs once per micro-batch, whereas forward may be recomputed.
        """
        x, mean, variance, training = cache
        m = max(x.size // x.shape[-1], 1)
        # With one value per channel, x̂ would be 0 whatever x is, and nothing before this layer could learn.
        if training and x.size == x.shape[-1]:
            raise UsageError("BatchNorm needs more than one value per channel; give it a larger micro-batch")
        sigma = np.sqrt(variance + self.eps)
        centred = x - per_channel(mean, x)
        dbeta = channel_sum(dy)
        dgamma = channel_dot(dy, centred) / sigma
        self.bias.grad += dbeta
        self.weight.grad += dgamma
        dx: Array = centred  # Its memory is reused.
        if training:
            self.running_mean.observed = mean
            self.running_var.observed = variance * (m / max(m - 1, 1)) if self.unbiased else variance
            dx *= per_channel(-dgamma / (m * sigma), x)
            dx += dy
            dx -= per_channel(dbeta / m, x)
        else:
            dx[...] = dy
        dx *= per_channel(self.weight.data / sigma, x)
        return dx


class LayerNorm(Layer):
    """Normalises each example over its last axis, so it needs no running statistics."""

    is_tokenwise = True

    def __init__(self, features: int, *, eps: float = 1e-5) -> None:
        self.eps = plain(eps)
        self.weight = Parameter((features,), init.constant(1), decay=False)
        self.bias = Parameter((features,), init.constant(0), decay=False)

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = γ·x̂ + β, with x̂ = (x − μ)/σ and σ = √(variance + eps), both along the last axis."""
        x = as_floats(x, self.weight)
        mean = row_sum(x) / x.shape[-1]
        y = x - mean
        sigma = np.sqrt(row_dot(y, y) / x.shape[-1] + self.eps)
        y /= sigma
        y *= self.weight.data
        y += self.bias.data
        return y, (x, mean, sigma)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """With g = dy·γ and means along the last axis: dx = (g − mean(g) − x̂·mean(g·x̂)) / σ.

        dγ = Σ dy·x̂ and dβ = Σ dy, over all other axes.
        """
        x, mean, sigma = cache
        normalized = x - mean
        normalized /= sigma
        self.weight.grad += channel_dot(dy, normalized)
        self.bias.grad += channel_sum(dy)
        dx: Array = dy * self.weight.data  # It starts as g.
        normalized *= row_dot(dx, normalized) / x.shape[-1]
        dx -= row_sum(dx) / x.shape[-1]
        dx -= normalized
        dx /= sigma
        return dx


class RMSNorm(Layer):
    """LayerNorm without the mean and the bias: it only rescales each vector along the last axis."""

    is_tokenwise = True

    def __init__(self, features: int, *, eps: float = 1e-5) -> None:
        self.eps = plain(eps)
        self.weight = Parameter((features,), init.constant(1), decay=False)

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = γ·x̂, with x̂ = x/r and r = √(mean(x²) + eps), the root mean square."""
        x = as_floats(x, self.weight)
        rms = np.sqrt(row_dot(x, x) / x.shape[-1] + self.eps)
        y = x / rms
        y *= self.weight.data
        return y, (x, rms)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """With g = dy·γ: dx = (g − x̂·mean(g·x̂)) / r, whose second term is x's influence through r.

        dγ = Σ dy·x̂, over all other axes.
        """
        x, rms = cache
        normalized = x / rms
        self.weight.grad += channel_dot(dy, normalized)
        dx: Array = dy * self.weight.data  # It starts as g.
        normalized *= row_dot(dx, normalized) / x.shape[-1]
        dx -= normalized
        dx /= rms
        return dx

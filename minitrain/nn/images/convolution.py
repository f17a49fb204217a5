"""Convolution as a matrix product: unfold each window into a row, then multiply by the weights."""

import numpy as np

from minitrain.nn import init
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.nn.hyperparameters import plain
from minitrain.nn.kernels.bands import band_blocks, convolve, correlate
from minitrain.nn.kernels.channels import channel_sum, per_channel
from minitrain.nn.kernels.windows import Padding, patch_blocks, unstack_windows, window_count
from minitrain.nn.layer import Layer, as_floats, unused_gradient
from minitrain.nn.parameter import Parameter


class Conv2d(Layer):
    """A square convolution of NHWC images. `weight` is (K, K, in, out) and `bias` is (out,).

    `padding` is a number of zeros for every side, ((top, bottom), (left, right)), "VALID" for none, or
    "SAME" for just enough to give ⌈H/stride⌉ rows, with the odd one at the bottom and on the right.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        stride: int = 1,
        padding: int | str | Padding = 0,
        bias: bool = True,
        weight_init: init.Initializer | None = None,
        bias_init: init.Initializer | None = None,
    ) -> None:
        if isinstance(padding, str):
            padding = padding.upper()
            if padding not in ("SAME", "VALID"):
                raise ValueError(f"padding must be SAME, VALID or numbers, not {padding!r}")
        elif np.min(padding) < 0:
            raise ValueError(f"padding cannot be negative: {padding}")
        if stride < 1:
            raise ValueError(f"the stride must be at least 1, not {stride}")
        self.kernel_size = plain(kernel_size)
        self.stride = plain(stride)
        self.padding = 0 if padding == "VALID" else plain(padding)
        default = init.uniform(max(kernel_size**2 * in_channels, 1) ** -0.5)
        shape = (kernel_size, kernel_size, in_channels, out_channels)
        self.weight = Parameter(shape, weight_init or default, torch_axes=(3, 2, 0, 1))
        self.bias = Parameter((out_channels,), bias_init or default) if bias else None

    def padding_for(self, x: Array) -> Padding:
        """The zeros around x, as ((top, bottom), (left, right))."""
        if isinstance(self.padding, str):
            vertical, horizontal = (
                max(self.kernel_size - 1 - (n - 1) % self.stride, 0) for n in x.shape[1:3]
            )
            return (vertical // 2, (vertical + 1) // 2), (horizontal // 2, (horizontal + 1) // 2)
        if isinstance(self.padding, int):
            return (self.padding, self.padding), (self.padding, self.padding)
        return self.padding

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y[n,r,c,o] = b[o] + Σᵢⱼₖ padded x[n, r·stride + i, c·stride + j, k] · W[i,j,k,o].

        x is (N, H, W, in) and y is (N, OH, OW, out). With one window per row, that is patches (N·OH·OW, K·K·in)
        times W as (K·K·in, out).
        """
        size, _, in_channels, out_channels = self.weight.shape
        if x.ndim != 4 or x.shape[3] != in_channels:
            raise ValueError(f"Conv2d {self.name} takes (N, H, W, {in_channels}) images, not {x.shape}")
        x = as_floats(x, self.weight)
        padding = self.padding_for(x)
        rows = window_count(x.shape[1], size, self.stride, padding[0])
        columns = window_count(x.shape[2], size, self.stride, padding[1])
        weights = self.weight.data.reshape(-1, out_channels)
        y = np.empty((len(x), rows, columns, out_channels), x.dtype)
        if self.stride == 1 and in_channels >= out_channels:  # The same sum, with less copying.
            for images, bands in band_blocks(x, size, padding):
                convolve(bands, self.weight.data, out=y[images])
        else:
            for images, patches in patch_blocks(x, size, self.stride, padding):
                np.matmul(patches, weights, out=y[images].reshape(-1, out_channels))
        if self.bias is not None:
            y += per_channel(self.bias.data, y)
        return y, x  # The patches are K² times larger than x, and quick to rebuild.

    def backward(self, dy: Array, cache: Cache) -> Array:
        """As in Linear, with dy as (N·OH·OW, out):

        dW       = patchesᵀ dy
        db       = Σ dy
        dpatches = dy Wᵀ

        and dx adds each row of dpatches back onto the window it came from, then drops the padding.
        """
        x = cache
        if self.bias is not None:
            self.bias.grad += channel_sum(dy)
        if self.needs_input_gradient and self.stride == 1 and dy.shape[1:3] == x.shape[1:3]:
            return self._backward_by_convolution(dy, x)

        size, _, in_channels, out_channels = self.weight.shape
        padding = self.padding_for(x)
        if not self.weight.frozen:
            for images, patches in patch_blocks(x, size, self.stride, padding):
                dweights = patches.T @ dy[images].reshape(-1, out_channels)
                self.weight.grad += dweights.reshape(self.weight.shape)
        if not self.needs_input_gradient:
            return unused_gradient(x)

        count, height, width, _ = x.shape
        (top, bottom), (left, right) = padding
        transposed = self.weight.data.reshape(size * size, in_channels, out_channels).transpose(0, 2, 1)
        dpatches = (dy.reshape(-1, out_channels) @ transposed).reshape(
            size * size, *dy.shape[:3], in_channels
        )
        padded_shape = (count, top + height + bottom, left + width + right, in_channels)
        dpadded = unstack_windows(dpatches, padded_shape, size, self.stride)
        return dpadded[:, top : top + height, left : left + width]

    def _backward_by_convolution(self, dy: Array, x: Array) -> Array:
        """The same gradients with no adding back, for stride 1.

        Input pixel p meets output pixel p − i through W[i], so dx is dy convolved with the flipped kernel,
        and the flipped dW pairs the same patches of dy with x. One patch matrix serves both.
        """
        vertical, horizontal = self.padding_for(x)
        flipped = self.weight.data[::-1, ::-1].transpose(0, 1, 3, 2).copy()
        dflipped: Array = np.zeros(flipped.shape, dy.dtype)
        dx = np.empty(x.shape, dy.dtype)
        for images, bands in band_blocks(dy, self.kernel_size, (vertical[::-1], horizontal[::-1])):
            convolve(bands, flipped, out=dx[images])
            if not self.weight.frozen:
                dflipped += correlate(bands, x[images])
        self.weight.grad += dflipped[::-1, ::-1].transpose(0, 1, 3, 2)
        return dx

import numpy as np
import pytest

from harness.checks import expect_close, random, remember
from layers import check_backward, check_keeps_float32, output, prepared
from minitrain import nn

SHAPES = pytest.mark.parametrize("shape", [(2, 3, 5), (4, 5)], ids=str)
LIKELY = {
    "weight": remember("γ is shared by all tokens of all examples, and multiplies the normalised x."),
    "bias": remember("β is shared by all tokens of all examples."),
    "dx": remember("μ and the variance depend on x too, which adds two terms; and γ differs along the row."),
}


@SHAPES
def test_forward(shape):
    layer, x = prepared(nn.LayerNorm(5, eps=0.1)), random("x").normal(2, 3, shape)

    def scaled(deviation, axis=-1):
        return (x - x.mean(axis, keepdims=True)) / deviation * layer.weight.data + layer.bias.data

    variance = x.var(-1, keepdims=True)
    suspects = {
        "the variance divides by C − 1. It is the biased one.": scaled(np.sqrt(variance * 5 / 4 + 0.1)),
        "eps is outside the square root.": scaled(np.sqrt(variance) + 0.1),
        "`self.eps` is not used.": scaled(np.sqrt(variance + 1e-5)),
        "the statistics are over the examples, as in BatchNorm.": scaled(np.sqrt(x.var(0) + 0.1), 0),
    }
    likely = remember("each token is normalised by itself, along the last axis.")
    for context in (nn.Context(), nn.Context(training=False)):
        want = scaled(np.sqrt(variance + 0.1))
        expect_close("y", output(layer, x, context), want, likely, suspects=suspects)


@SHAPES
def test_backward(shape):
    x = random("x").normal(2, 3, shape)
    check_backward(prepared(nn.LayerNorm(5, eps=0.1)), x, LIKELY)
    check_keeps_float32(nn.LayerNorm(5), x)

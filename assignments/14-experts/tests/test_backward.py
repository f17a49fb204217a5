import numpy as np
from dense import WIDTH, check_backward, mixture

from harness.checks import expect, random, remember
from minitrain import nn

SOFTMAX = remember(
    "dp is dy · the output for a chosen expert, and the softmax then spreads it over all E logits."
)


def test_without_the_balance_term():
    check_backward(mixture(4, 2, 0.0), (7,), SOFTMAX)
    check_backward(mixture(5, 3, 0.0), (2, 6), SOFTMAX)


def test_with_the_balance_term():
    rule = remember("the term adds term.gradient · slope to the dp of every token, for all E experts.")
    check_backward(mixture(5, 2, 0.5), (2, 6), rule, weight=3.0)


def test_float32():
    layer, x = mixture(4, 2, 0.5, np.float32), random("x").standard_normal((6, WIDTH), np.float32)
    dx = layer.backward(x, layer.forward(x, nn.Context())[1])
    expect(
        dx.dtype == np.float32,
        f"For float32 inputs, dx is {dx.dtype}.",
        "the slope is float64, and widened dp.",
    )

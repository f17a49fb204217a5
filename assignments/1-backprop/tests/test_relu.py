import numpy as np

from harness.checks import expect_close, random, remember
from layers import TRAINING, check_backward, check_keeps_float32, output
from minitrain import nn


def test_negative_inputs_become_zero():
    x = random("x").normal(size=(4, 3, 5))
    expect_close("y", output(nn.ReLU(), x), (x + np.abs(x)) / 2)


def test_gradient_matches_finite_differences():
    x = random("x").normal(size=(4, 6))
    check_backward(
        nn.ReLU(), x + np.sign(x) / 100, {"dx": remember("the mask must come from the forward pass.")}
    )
    check_keeps_float32(nn.ReLU(), x)


def test_the_gradient_at_zero_is_zero():
    layer = nn.ReLU()
    _, cache = layer.forward(np.array([[-1.0, 0.0, 2.0]]), TRAINING)
    expect_close(
        "dx for x = (−1, 0, 2)", layer.backward(np.ones((1, 3)), cache), [[0, 0, 1]], ">= in place of >."
    )

import pytest

from harness.checks import random, remember
from layers import check_backward, check_keeps_float32, prepared
from minitrain import nn

LIKELY = {
    "weight": remember("dW pairs the forward pass's x with dy, and is (in, out)."),
    "bias": remember("db sums dy over every axis but the last."),
    "dx": "a missing transpose, which a square W lets through.",
}


@pytest.mark.parametrize(
    ("shape", "outputs", "bias"), [((5, 4), 4, True), ((5, 4), 3, False), ((2, 3, 4), 5, True)], ids=str
)
def test_gradients_match_finite_differences(shape, outputs, bias):
    check_backward(prepared(nn.Linear(4, outputs, bias=bias)), random("x").normal(size=shape), LIKELY)


def test_float32_stays_float32():
    check_keeps_float32(nn.Linear(4, 3), random("x").normal(size=(5, 4)))

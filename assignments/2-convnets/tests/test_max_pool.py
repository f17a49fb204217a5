import numpy as np
from pools import CASES, check_pool

from harness.checks import expect_close, random, remember
from layers import TRAINING
from minitrain import nn


@CASES
def test_values_and_gradients(size, stride):
    check_pool(
        nn.MaxPool2d(size, stride), np.max, remember("a pixel that wins two windows must get both gradients.")
    )


def test_a_tie_goes_to_the_first_maximum():
    layer = nn.MaxPool2d(2)
    _, cache = layer.forward(np.array([1.0, 7, 7, 7]).reshape(1, 2, 2, 1), TRAINING)
    dx = layer.backward(np.ones((1, 1, 1, 1)), cache).ravel()
    suspects = {"every tied pixel got the gradient.": [0, 1, 1, 1]}
    likely = remember("the first maximum in row-major order takes all of dy.")
    expect_close("dx of the window [[1, 7], [7, 7]]", dx, [0, 1, 0, 0], likely, suspects=suspects)


def test_values_far_below_zero():
    x = -1e30 * random("far").uniform(1, 2, size=(1, 2, 2, 1))
    likely = "the search for the maximum starts from a large negative number, not from −∞."
    expect_close(
        "The maximum of values near −10³⁰", nn.MaxPool2d(2).forward(x, TRAINING)[0], [[[[x.max()]]]], likely
    )

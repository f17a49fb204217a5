import numpy as np
from pools import CASES, check_pool

from harness.checks import remember
from minitrain import nn


@CASES
def test_values_and_gradients(size, stride):
    check_pool(
        nn.AvgPool2d(size, stride),
        np.mean,
        remember("each pixel gets dy / size² from every window that it is in."),
    )

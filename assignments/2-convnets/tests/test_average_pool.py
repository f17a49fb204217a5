import numpy as np
from pools import CASES, check_pool

from minitrain import nn


@CASES
def test_values_and_gradients(size, stride):
    check_pool(
        nn.AvgPool2d(size, stride), np.mean, "each pixel gets dy / size² from every window that it is in."
    )

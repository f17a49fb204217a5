"""The convolutions that are tested: (kernel size, options, the zeros on top and on the left, y's height and width).

The images are 5 × 6 with 2 channels.
"""

import pytest

from harness.checks import random
from layers import prepared
from minitrain import nn

CASES = pytest.mark.parametrize(
    ("size", "options", "corner", "pixels"),
    [
        pytest.param(3, {}, (0, 0), (3, 4), id="plain"),
        pytest.param(3, {"padding": 1, "bias": False}, (1, 1), (5, 6), id="padded"),
        pytest.param(2, {"stride": 2}, (0, 0), (2, 3), id="strided"),
        pytest.param(3, {"stride": 2, "padding": "SAME"}, (1, 0), (3, 3), id="lopsided"),
        pytest.param(1, {"stride": 3}, (0, 0), (2, 2), id="skipping"),
    ],
)


def example(size, options):
    return prepared(nn.Conv2d(2, 3, size, **options)), random("x").normal(size=(2, 5, 6, 2))

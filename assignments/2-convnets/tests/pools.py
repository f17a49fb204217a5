"""What the two pooling tasks share."""

import numpy as np
import pytest

from harness.checks import expect_close, random, remember
from layers import check_backward, check_keeps_float32, output

CASES = pytest.mark.parametrize(
    ("size", "stride"), [(2, 2), (3, 2), (2, 3)], ids=["tiles", "overlaps", "gaps"]
)


def check_pool(layer, summarize, likely):
    # Distinct values, mostly negative, in images that the windows do not cover exactly.
    x = random("x").permutation(140).reshape(2, 5, 7, 2) / 10 - 12
    tops, lefts = (range(0, length - layer.size + 1, layer.stride) for length in (5, 7))
    want = np.zeros((2, len(tops), len(lefts), 2))
    for n, r, c, k in np.ndindex(want.shape):
        want[n, r, c, k] = summarize(x[n, tops[r] :, lefts[c] :, k][: layer.size, : layer.size])
    expect_close(
        "y", output(layer, x), want, remember("windows start `stride` apart, and partial ones are dropped.")
    )
    check_backward(layer, x, {"dx": likely})
    check_keeps_float32(layer, x)

import tracemalloc

import numpy as np

from harness.checks import expect, expect_close, random
from minitrain.nn.kernels.tiles import COLUMNS, ROWS, Masks
from minitrain.nn.tiled_attention import NoRing

LENGTH = 4096


def measured(what, run):
    tracemalloc.start()
    result = run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    allowed = 16 * ROWS * COLUMNS * 4  # Sixteen tiles. The scores that may be seen fill 64.
    problem = f"At L = {LENGTH}, {what} took {peak / 1e6:.1f} MB, and may take {allowed / 1e6:.1f}."
    expect(peak <= allowed, problem, "the tiles' scores are kept, or put together into whole rows.")
    return result


def test_a_long_window():
    q, k, v, dy = random("long").standard_normal((4, 1, 1, LENGTH, 4), np.float32)
    masks = Masks(range(1), 1, LENGTH, np.arange(1), None, 0.0, ())
    passes = NoRing(np.arange(LENGTH), np.arange(LENGTH))
    y, log_sum_exp = measured("forward", lambda: passes.forward(q, k, v, masks))
    dv = measured("backward", lambda: passes.backward(dy, q, k, v, y, log_sum_exp, masks))[2]
    p = np.exp(k[0, 0].astype(float) @ q[0, 0, -1])
    expect_close("The last token's y", y[0, 0, -1], p @ v[0, 0] / p.sum(), tolerance=1e-2)
    expect_close("dV, summed over the tokens,", dv.sum(axis=2), dy.sum(axis=2), tolerance=1e-2)

import numpy as np

from harness.checks import expect, expect_close, remember
from minitrain.parallel.context import zigzag


def test_each_block_has_an_early_and_a_late_piece():
    for window, blocks in (8, 2), (6, 1), (30, 3), (16, 8), (4096, 4):
        size, got = window // (2 * blocks), zigzag(window, blocks)
        want = [[i for i in range(window) if i // size in (b, 2 * blocks - 1 - b)] for b in range(blocks)]
        suspects = {
            "the blocks are consecutive, so the last has far more work.": np.arange(window).reshape(
                blocks, -1
            )
        }
        rule = remember("block b has pieces b and 2K − 1 − b, with its places in ascending order.")
        expect_close(f"zigzag({window}, {blocks})", got, want, rule, suspects=suspects)
        expect(
            isinstance(got, np.ndarray) and got.dtype.kind in "iu", "The places must be an array of integers."
        )

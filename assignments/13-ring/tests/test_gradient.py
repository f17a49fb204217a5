import numpy as np
from plain import Case, small_tiles

from harness.checks import remember


def test_one_tile():
    Case().check_backward(remember("P = exp(S − log-sum-exp), and it is 0 where `tile.hidden` is true."))


def test_many_tiles():
    likely = "a sum over a whole row is taken over one tile only, or a tile overwrites what another added."
    with small_tiles():
        Case().check_backward(likely)
        Case(dtype=np.float32).check_backward(likely)
        Case().check_backward(likely, [np.arange(12, 19), np.arange(0, 5), np.arange(5, 12)])
        Case(heads=6, kv_heads=2).check_backward(
            remember("several query heads add to one head of dK and dV.")
        )


def test_large_scores():
    with small_tiles():
        Case(shift=2000).check_backward("exp overflowed. Subtract the log-sum-exp first.")


def test_dropout():
    with small_tiles():
        Case(dropout=0.3).check_backward(remember("dropout acts twice in backward: on P for dV, and on dP."))

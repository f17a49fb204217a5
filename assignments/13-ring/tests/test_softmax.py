import numpy as np
from plain import Case, small_tiles

from harness.checks import remember

RESCALE = "the sums of the earlier tiles are not all rescaled when the maximum grows."


def test_one_tile():
    Case().check_forward(remember("S = q kᵀ, with no further scale, and −∞ where `tile.hidden` is true."))


def test_many_tiles():
    with small_tiles():
        Case().check_forward(RESCALE)
        Case(heads=6, kv_heads=2).check_forward(remember("`tile.keys` names the head of K and V."))
        Case(dtype=np.float32).check_forward(RESCALE)


def test_keys_that_arrive_in_parts():
    with small_tiles():
        parts = [np.arange(0, 5), np.arange(12, 19), np.arange(5, 12)]
        Case().check_forward(remember("each call of `add` goes on from the sums of the calls before."), parts)


def test_large_scores():
    with small_tiles():
        Case(shift=2000).check_forward("exp overflowed. Subtract the largest score so far.")


def test_dropout():
    with small_tiles():
        rule = remember("dropout acts on what multiplies V, and not on the softmax's own sum.")
        Case(dropout=0.3).check_forward(rule)

import numpy as np
from dense import likeliest, softmax

from harness.checks import expect, expect_close, random, remember
from minitrain.nn.experts import route


def check(logits, active, about_p, about_choice):
    given, want = logits.copy(), softmax(logits.astype(float))
    with np.errstate(all="ignore"):
        p, chosen = route(given, active)
    expect(np.array_equal(given, logits), "route changed the logits in place.")
    expect_close("p", p, want, about_p, tolerance=1e-5)
    expect(p.dtype == logits.dtype, f"For {logits.dtype} logits, p is {p.dtype}.")
    suspects = {
        "these are the least likely experts.": likeliest(-want, active),
        "the experts are in order of probability, and not of number.": np.argsort(-want)[..., :active],
    }
    expect_close("chosen", chosen, likeliest(want, active), about_choice, suspects=suspects)
    expect(chosen.dtype.kind in "iu", "The chosen experts must be integers.")


def test_the_likeliest_experts():
    rule = remember("p is the softmax over all E experts, on the last axis, and is not normalised again.")
    for shape, active in ((7, 5), 2), ((2, 6, 8), 3), ((4, 3), 1), ((4, 3), 3):
        for dtype in np.float64, np.float32:
            check(random(shape).normal(size=shape).astype(dtype), active, rule, "")


def test_large_logits():
    logits = random("large").normal(size=(6, 4)) + np.array([[-900], [900]] * 3)
    check(logits, 2, "exp overflowed. Subtract each token's own largest logit.", "")


def test_ties():
    logits = random("ties").integers(3, size=(20, 64)).astype(float)
    check(logits, 5, "", "of equal experts the lower number must win, and NumPy's usual sort is not stable.")

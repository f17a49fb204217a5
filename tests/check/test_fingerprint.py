"""Fingerprints add up over parts, see one bit, and measure a difference."""

import numpy as np
import pytest

from minitrain.check.hints import value_hints
from minitrain.recording.fingerprint import Fingerprint, fingerprint

X = np.random.default_rng(0).normal(size=(4, 6, 10)).astype(np.float32)


@pytest.mark.parametrize("axis", range(3))
def test_parts_add_up_to_the_whole(axis):
    places = np.array_split(np.random.default_rng(axis).permutation(X.shape[axis]), 3)
    total = sum((fingerprint(X.take(own, axis), {axis: own}) for own in places), Fingerprint())
    assert total.bits == fingerprint(X).bits
    assert total.projections == pytest.approx(fingerprint(X).projections)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_every_single_bit_and_two_signs_are_seen(dtype):
    x = X[0].astype(dtype)
    seen = {fingerprint(x).bits, fingerprint(x * np.where(np.arange(10) < 2, -1, 1).astype(dtype)).bits}
    for bit in range(8 * x.itemsize):
        changed = x.copy()
        changed.view(f"u{x.itemsize}")[2, 3] ^= 1 << bit
        seen.add(fingerprint(changed).bits)
    assert len(seen) == 2 + 8 * x.itemsize
    assert fingerprint(np.array([0.0, -0.0])) == Fingerprint()


@pytest.mark.parametrize(
    ("wrong", "hints"),
    [
        (2 * X, ["it is exactly 2 times what it should be"]),
        (X / 3, ["it is exactly 1/3 times what it should be"]),
        (X * 1.0123, ["it is 1.0123 times what it should be"]),
        (X[::-1], ["it has the right values in the wrong places"]),
        (X * 0, ["it is all zeros"]),
        (X * np.nan, ["it is not finite"]),
        (X + 0.01 * X[::-1], []),
    ],
)
def test_a_pattern_is_named_only_where_there_is_one(wrong, hints):
    assert list(value_hints(fingerprint(wrong), fingerprint(X), {})) == hints

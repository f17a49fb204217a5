"""Attention with the whole matrix of scores, for comparison."""

from contextlib import contextmanager

import numpy as np

from harness.checks import expect, expect_close, random, remember
from minitrain.nn.kernels import tiles
from minitrain.nn.tiled_attention import RunningGradient, RunningSoftmax


@contextmanager
def small_tiles():
    """So that a short window has many tiles, of several shapes."""
    usual, (tiles.ROWS, tiles.COLUMNS) = (tiles.ROWS, tiles.COLUMNS), (4, 7)
    yield
    tiles.ROWS, tiles.COLUMNS = usual


class Case:
    """Random inputs, and the right results. `shift` is added to every score."""

    def __init__(self, length=19, heads=2, kv_heads=2, *, dropout=0.0, documents=False, shift=0, dtype=float):
        rng, examples, depth = random("case", length, heads, kv_heads), 3, 5
        shapes = [(examples, count, length, depth) for count in (heads, heads, kv_heads, kv_heads)]
        q, dy, k, v = (rng.normal(size=shape).astype(dtype) for shape in shapes)
        if shift:
            q[..., 0], k[..., 0] = shift, 1
        self.inputs, self.dtype = {"q": q, "k": k, "v": v, "dy": dy}, np.dtype(dtype)
        self.q, self.k, self.v, self.dy, self.places = (
            q.copy(),
            k.copy(),
            v.copy(),
            dy.copy(),
            np.arange(length),
        )
        is_start = rng.random((examples, length)) < 0.2 * documents
        starts = np.maximum.accumulate(self.places * is_start, axis=1)
        self.masks = tiles.Masks(range(heads), kv_heads, length, np.arange(examples), starts, dropout, (7,))

        q, dy, k, v = (each.astype(float) for each in (q, dy, k, v))
        k, v = k.repeat(heads // kv_heads, axis=1), v.repeat(heads // kv_heads, axis=1)
        sees = (self.places <= self.places[:, None]) & (self.places >= starts[:, None, :, None])
        scores, kept = np.where(sees, q @ k.swapaxes(2, 3), -np.inf), 1
        if dropout:
            keeps = [self.masks._keep(slice(None), head, self.places, self.places) for head in range(heads)]
            kept = np.stack(keeps, axis=1) / (1 - dropout)
        self.log_sum_exp = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
        p = np.exp(scores - self.log_sum_exp)
        self.y, dp = p * kept @ v, dy @ v.swapaxes(2, 3) * kept
        ds = p * (dp - (p * dp).sum(axis=-1, keepdims=True))
        self.dq, self.dq_without_the_row = ds @ k, p * dp @ k
        self.dk, self.dv = (
            each.reshape(examples, kv_heads, -1, length, depth).sum(axis=2)
            for each in (ds.swapaxes(2, 3) @ q, (p * kept).swapaxes(2, 3) @ dy)
        )
        self.y, self.log_sum_exp = self.y.astype(dtype), self.log_sum_exp.astype(dtype)

    def compare(self, name, got, likely, places=slice(None), suspects=None):
        tolerance = 1e-9 if self.dtype == float else 1e-3
        want = getattr(self, name)[:, :, places]
        expect_close(name, got, want, likely, suspects=suspects, tolerance=tolerance)
        rule = remember("np.zeros and np.full make float64 unless they are given q's dtype.")
        expect(got.dtype == self.dtype, f"For {self.dtype} inputs, {name} is {got.dtype}.", rule)
        for changed, original in self.inputs.items():
            expect(
                np.array_equal(getattr(self, changed), original), f"The input {changed} was changed in place."
            )

    def visits(self, parts):
        """(k, v, their places, tiles) for each part of the keys. By default there is one."""
        for part in parts or [self.places]:
            k, v = (self.k, self.v) if parts is None else (self.k[:, :, part], self.v[:, :, part])
            yield k, v, part, self.masks.tiles(self.places, part)

    def check_forward(self, likely, parts=None):
        softmax = RunningSoftmax(self.q)
        with np.errstate(all="ignore"):
            for k, v, _, some_tiles in self.visits(parts):
                softmax.add(k, v, some_tiles)
            result = softmax.result()
        expect(
            isinstance(result, tuple) and len(result) == 2, "`result` must return the pair (Y, log-sum-exp)."
        )
        self.compare("y", result[0], likely)
        self.compare(
            "log_sum_exp", result[1], remember("it is log Σ exp(S) of the true scores, without dropout.")
        )

    def check_backward(self, likely, parts=None):
        gradient = RunningGradient(self.dy, self.q, self.y.copy(), self.log_sum_exp.copy())
        dks, dvs = np.zeros_like(self.k), np.zeros_like(self.v)
        with np.errstate(all="ignore"):
            for k, v, part, some_tiles in self.visits(parts):
                dk, dv = np.zeros_like(k), np.zeros_like(v)
                gradient.add(k, v, dk, dv, some_tiles)
                dks[:, :, part], dvs[:, :, part] = dk, dv
        suspects = {"dS lacks the term that sums over the whole row.": self.dq_without_the_row}
        self.compare("dv", dvs, likely)
        self.compare("dq", gradient.dq, likely, suspects=suspects)
        self.compare("dk", dks, likely)

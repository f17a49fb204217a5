"""Run an ExpertParallel around experts that note all that they are given."""

from types import SimpleNamespace

import numpy as np

from harness.checks import expect, expect_close, random, remember
from minitrain import nn
from minitrain.parallel.experts import ExpertParallel

WIDTH = 5


class Own:
    """Stands in for a rank's experts. Expert e multiplies its rows by e + 2."""

    def __init__(self, numbers, dtype):
        self.numbers, self.unit = np.array(numbers), SimpleNamespace(dtype=np.dtype(dtype))
        self.forwards, self.backwards = [], []

    def forward(self, x, context):
        expect(isinstance(x, tuple | list) and len(x) == 2, "`own.forward` takes the pair (rows, counts).")
        rows, counts = x
        rule = remember("its counts are those that the source has for this rank's experts.")
        problem = (
            f"`own` has {len(self.numbers)} expert(s), and got {len(rows)} rows with the counts {counts}."
        )
        expect(np.shape(counts) == self.numbers.shape and sum(counts) == len(rows), problem, rule)
        factors = (self.numbers + 2).repeat(counts)[:, None].astype(rows.dtype)
        self.forwards.append(rows.copy())
        return rows * factors, factors

    def backward(self, dy, cache):
        expect(len(dy) == len(cache), "`own.backward` got one source's dy with another's cache.")
        self.backwards.append(dy.copy())
        return dy * cache


def check_parallel(comm, *loads, dtype=np.float64):
    """Each of `loads` is a micro-batch: [rank, expert], how many rows. All go forward before any goes backward."""
    each = loads[0].shape[1] // comm.size
    mine = range(comm.rank * each, (comm.rank + 1) * each)
    own, caches = Own(mine, dtype), []
    layer = ExpertParallel(own, comm)
    for name, calls in ("y", own.forwards), ("dx", own.backwards):
        for number, load in enumerate(loads):
            experts = [np.arange(len(counts)).repeat(counts) for counts in load]
            rows = [random(name, number, r).integers(-9, 9, (len(e), WIDTH)) for r, e in enumerate(experts)]
            given = rows[comm.rank].astype(np.result_type(dtype, np.float32))
            calls.clear()
            if name == "y":
                got, cache = layer.forward((given, load[comm.rank].copy()), nn.Context())
                caches.append(cache)
            else:
                got = layer.backward(given, caches[number])
            rule = remember(
                "call `own` once for each source rank, in ascending order, even if it sent no rows."
            )
            expect(len(calls) == comm.size, f"For {name}, `own` was called {len(calls)} time(s).", rule)
            for source, call in enumerate(calls):
                want = rows[source][np.isin(experts[source], mine)]
                expect_close(f"For {name}, what `own` got in call {source}", call, want, rule)
            rule = remember("each result goes back to its source, into the place of its row.")
            expect_close(name, got, given * (experts[comm.rank][:, None] + 2), rule)
            expect(got.dtype == given.dtype, f"{name} is {got.dtype}, and not {given.dtype}.")

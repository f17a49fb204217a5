"""Checks that any stage must pass. The expected values come from plain layers in one process, with no stage."""

import re
import tracemalloc
from contextlib import contextmanager

import numpy as np

from harness.checks import expect, expect_close, random, remember, symptom
from harness.failures import Wrong
from minitrain import nn
from minitrain.comm import CollectiveMismatch
from minitrain.parallel.unit import Unit

CONTEXT = nn.Context()
SLACK = 60_000  # Bytes of activations and Python objects: far less than a shard of the large unit.


class Bench:
    """A stage around a unit of 77 parameters, or 126,139 if large. Neither divides among 2, 3 or 4 ranks."""

    def __init__(self, comm, stage_class, exact=False, large=False, dtype=np.float64):
        self.comm = comm
        self.dtype = np.dtype(dtype)
        self.tolerance = 1e-9 if dtype == np.float64 else 1e-4
        self.widths = (400, 313, 2) if large else (5, 7, 5)
        self.unit = Unit("unit", self.make_layer(), comm.size, self.dtype, comm.meter)
        self.parameters = list(self.unit.layer.named_parameters().values())
        self.count = sum(parameter.size for parameter in self.parameters)
        self.size = next(size for size in range(self.count, 2 * self.count) if size % comm.size == 0)
        self.stage = stage_class(self.unit, comm, exact)

    def make_layer(self):
        inputs, hidden, outputs = self.widths
        return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs, bias=False))

    def weights(self, step):
        return self.padded(random("weights", step).normal(size=self.count))

    def padded(self, values):
        return np.pad(values, (0, self.size - self.count))

    def shard(self, whole):
        return np.split(whole, self.comm.size)[self.comm.rank]

    def load(self, step):
        """Do what the optimiser does: write this rank's part of new weights, in place."""
        self.stage.parameters[...] = self.weights(step)[self.stage.owned]
        self.stage.after_update()

    def batch(self, *key):
        """(x, dy), different for each key."""
        rng = random("batch", *key)
        return tuple(rng.normal(size=(3, width)).astype(self.dtype) for width in self.widths[::2])

    def plain(self, step, x, dy):
        """(y, dx, the flat gradient)."""
        layer, values = self.make_layer(), self.weights(step)
        parameters = layer.named_parameters().values()
        for parameter in parameters:
            parameter.data, values = (
                values[: parameter.size].reshape(parameter.shape),
                values[parameter.size :],
            )
            parameter.grad = np.zeros(parameter.shape)
        y, cache = layer.forward(x, CONTEXT)
        dx = layer.backward(dy, cache)
        return y, dx, self.padded(np.concatenate([parameter.grad.ravel() for parameter in parameters]))


@contextmanager
def in_step(comm, busy, call):
    """Around a call in a round in which the first `busy` ranks have a micro-batch.

    The ranks meet after it. Otherwise one that skipped a collective would run ahead, and report wrong values.
    """
    try:
        yield
        comm.with_own_counters().barrier()
    except CollectiveMismatch as error:
        if "barrier()" not in str(error):
            raise
        calls = re.sub(r"barrier\(\) at .*", f"had left {call}, and made no such call", str(error))
        idle = f"an idle rank skipped a collective. One that gets None must still make every call in {call}."
        likely = idle if busy < comm.size else "a collective that only some ranks make."
        expect(False, f"With a micro-batch on {busy} of {comm.size} ranks, {calls}", likely)


@contextmanager
def in_float32():
    """Around checks in float32 that have just passed in float64."""
    try:
        yield
    except (Wrong, TypeError, ValueError, CollectiveMismatch) as error:
        likely = "an array is float64 whatever the model's type is, as np.zeros makes it without a dtype."
        expect(False, f"This works in float64, but not in float32: {symptom(error)}", likely)


def check_values(comm, stage_class, busy, exact=False):
    check_steps(Bench(comm, stage_class, exact), busy)
    with in_float32():
        check_steps(Bench(comm, stage_class, exact, dtype=np.float32), busy)


def check_fields(bench, sharded=True):
    for name in ("unit", "owned", "parameters", "gradients"):
        expect(
            hasattr(bench.stage, name), f"The stage has no `{name}`; parallel/zero_stage.py lists its fields."
        )
    everything = np.arange(bench.size)
    positions = bench.shard(everything) if sharded else everything
    likely = remember(
        f"rank r owns the r-th equal piece of the padded buffer, here of {bench.size} elements."
    )
    expect(isinstance(bench.stage.owned, slice), f"`owned` is {bench.stage.owned!r}, not a slice.", likely)
    expect_close("The positions in `owned`", everything[bench.stage.owned], positions, likely)
    for name in ("parameters", "gradients"):
        array = getattr(bench.stage, name)
        expect_close(
            f"`{name}`", array, 0 * positions, remember("it should be zeros, exactly as long as `owned`.")
        )
        expect(
            array.dtype == bench.unit.dtype, f"`{name}` is {array.dtype}, but the unit is {bench.unit.dtype}."
        )
    shared = np.shares_memory(bench.stage.parameters, bench.stage.gradients)
    expect(not shared, "`parameters` and `gradients` are the same memory.")


def check_forward(bench, step, x, dy, busy=None):
    """Returns the cache."""
    with in_step(bench.comm, busy or bench.comm.size, "forward"):
        result = bench.stage.forward(x, CONTEXT)
    expect(isinstance(result, tuple) and len(result) == 2, "forward must return the pair (y, cache).")
    if x is None:
        expect(result[0] is None, "forward gave a y to a rank that has no micro-batch.")
    else:
        stale = {"the unit still has the weights from before the update.": bench.plain(step - 1, x, dy)[0]}
        likely = "the unit does not see every rank's updated shard of the parameters."
        expect_close(
            f"y in step {step}",
            result[0],
            bench.plain(step, x, dy)[0],
            likely,
            suspects=stale,
            tolerance=bench.tolerance,
        )
    return result[1]


def check_steps(bench, busy):
    """Two steps. In round i of each, the first busy[i] ranks have a micro-batch, and the others pass None."""
    stage, comm, before = bench.stage, bench.comm, 0
    for step in (1, 2):
        bench.load(step)
        stage.zero_gradients()
        pieces = np.zeros((len(busy), comm.size, bench.size))
        for number, ranks in enumerate(busy):
            x, dy = bench.batch(step, number, comm.rank) if comm.rank < ranks else (None, None)
            cache = check_forward(bench, step, x, dy, ranks)
            with in_step(comm, ranks, "backward"):
                dx = stage.backward(dy, cache)
            if x is not None:
                expect_close(
                    "dx",
                    dx,
                    bench.plain(step, x, dy)[1],
                    remember("backward must return the unit's dx."),
                    tolerance=bench.tolerance,
                )
            for rank in range(ranks):
                pieces[number, rank] = bench.plain(step, *bench.batch(step, number, rank))[2]
        stage.before_update()
        pieces = pieces[..., stage.owned]
        total = pieces.sum(axis=(0, 1))
        suspects = {
            "this is the rank's own gradient; the other ranks' were never added.": pieces[:, comm.rank].sum(
                0
            ),
            "this is the mean over ranks. Stages only sum: the trainer divides, once.": total / comm.size,
            "each micro-batch overwrites the one before, instead of adding to it.": pieces[-1].sum(0),
            "the last step's gradient is still in there.": total + before,
        }
        likely = "a buffer that is not zeroed, or is reduced twice, counts some micro-batch more than once."
        expect_close(
            f"`gradients` in step {step}",
            stage.gradients,
            total,
            likely,
            suspects=suspects,
            tolerance=bench.tolerance,
        )
        before = total


def check_traffic(comm, stage_class, rounds, passes, likely, exact=False):
    """A pass is one reduce-scatter or one all-gather of the whole unit."""

    def check(dtype):
        comm.traffic.clear()
        bench = Bench(comm, stage_class, exact, dtype=dtype)
        check_steps(bench, [comm.size] * rounds)
        sent, one_pass = (
            comm.bytes_sent // 2,
            bench.size * bench.dtype.itemsize // comm.size * (comm.size - 1),
        )
        calls = ", ".join(f"{traffic.calls / 2:g} × {name}" for name, traffic in comm.traffic.items())
        problem = (
            f"A step of {rounds} micro-batch(es) sent {sent} bytes, but should send {passes * one_pass}."
        )
        expect(
            sent == passes * one_pass, f"{problem} It called {calls or 'no collective of `comm`'}.", likely
        )

    check(np.float64)
    with in_float32():
        check(np.float32)


@contextmanager
def counting_memory():
    """Yields a function for the bytes allocated since, and still alive, whoever made them and however."""
    np.random.default_rng()  # NumPy imports this part of itself on first use.
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def check_memory(comm, stage_class, wholes, shards, likely):
    """Between calls, the stage may hold so many whole buffers and so many shards."""

    def check(when):
        held, allowed = alive(), (wholes + shards / comm.size) * bench.size * 8
        problem = (
            f"After {when} the rank holds {held:,} bytes, but needs only {allowed:,.0f}: {shards} shard(s) and "
            f"{wholes} whole buffer(s). The excess is {(held - allowed) / (bench.size * 8):.1f} whole buffer(s)."
        )
        expect(held < allowed + SLACK, problem, likely[when])

    with counting_memory() as alive:
        bench = Bench(comm, stage_class, large=True)
        check("__init__")
        bench.load(1)
        bench.stage.zero_gradients()
        for x, dy in (bench.batch(comm.rank), (None, None)):
            _, cache = bench.stage.forward(x, CONTEXT)
            check("forward")
            bench.stage.backward(dy, cache)
            del cache
            check("backward")

"""Drive a Pipeline as the Engine does, around a stage that notes all that is asked of it."""

import re
import weakref
from contextlib import contextmanager

import numpy as np

from harness.checks import expect, expect_close, random
from minitrain import nn
from minitrain.comm import CollectiveMismatch, CollectiveTimeout
from minitrain.parallel.pipeline import Owed, Pipeline
from minitrain.parallel.running_averages import Observations

WIDTHS = 5, 8, 6, 7, 4  # No two boundaries are alike.

# Whole steps of six micro-batches, for the last stage, the one before it, and so on.
ORDERS = {
    "GPipe": ["FFFFFFBBBBBB"] * 4,
    "1F1B": ["FBFBFBFBFBFB", "FFBFBFBFBFBB", "FFFBFBFBFBBB", "FFFFBFBFBBBB"],
    "pairs": ["FFBBFFBBFFBB"] * 4,
}


def order_of(name, stage, stages, count):
    """A step of up to six micro-batches, as words such as F0 and B0."""
    letters = ORDERS[name][stages - 1 - stage]
    numbered = [(letter, letters[:place].count(letter)) for place, letter in enumerate(letters)]
    return [f"{letter}{number}" for letter, number in numbered if number < count]


def schedule_of(name):
    """As a schedule, so that the executor can be tested without yours."""

    def schedule(stage, stages):
        for letter in ORDERS[name][stages - 1 - stage].rstrip("B") + "B" * (name != "GPipe"):
            yield {"F": "forward", "B": "backward"}[letter]
        while True:
            yield "forward"

    return schedule


def weight(stage, dtype):
    return (random("weight", stage).normal(size=WIDTHS[stage : stage + 2]) / 2).astype(dtype)


class Stage:
    """Stands in for a ShardedModel: y = sin(x W)."""

    def __init__(self, stage, dtype):
        self.stage, self.weight = stage, weight(stage, dtype)
        self.start_step()

    def start_step(self):
        self.gradient, self.forwards = np.zeros_like(self.weight), 0
        self.passes, self.lasts, self.draws, self.arrays = [], [], [], []

    def note(self, number, **arrays):
        for name, array in arrays.items():
            if array is not None:
                likely = "an array must travel as it is; np.empty and np.zeros make float64."
                problem = f"{name} is {array.dtype}, but the model is {self.weight.dtype}."
                expect(array.dtype == self.weight.dtype, problem, likely)
                self.arrays.append((number, name, weakref.ref(array)))

    def forward(self, x, context):
        number, self.forwards = self.forwards, self.forwards + 1
        self.passes.append(f"F{number}")
        self.draws.append(context.draw("dropout"))
        is_input = x is None or (isinstance(x, np.ndarray) and x.shape[1:] == self.weight.shape[:1])
        likely = (
            "only the first stage reads x. The others compute on the `array` of the parcel that they receive."
        )
        expect(is_input, f"Stage {self.stage} gave its layers something other than their input.", likely)
        self.note(number, x=x)
        y = None if x is None else np.sin(x @ self.weight)
        self.note(number, y=y)
        return y, [(number, x)] if context.training else []

    def backward(self, dy, caches, *, last):
        expect(caches, "A backward pass got empty caches.", "it was run twice.")
        number, x = caches.pop()
        self.passes.append(f"B{number}")
        self.lasts.append(last)
        if x is None:
            return None
        likely = "`owed.dy` is known only on the last stage. The others receive dy, and take the oldest pass first."
        shape = len(x), self.weight.shape[1]
        expect(np.shape(dy) == shape, f"After {' '.join(self.passes)}, dy is not of shape {shape}.", likely)
        self.note(number, dy=dy)
        inner = dy * np.cos(x @ self.weight)
        self.gradient += x.T @ inner
        dx = inner @ self.weight.T
        self.note(number, dx=dx)
        return dx


@contextmanager
def ending(comm, what, likely=""):
    """The stages meet afterwards, as they do in the Engine."""
    try:
        yield
        comm.with_own_counters().barrier()
    except (CollectiveMismatch, CollectiveTimeout) as error:
        text = str(error).replace("\nIf it is only slow, raise --timeout.", "")
        if "barrier()" in text:
            likely = likely or "a stage finished with a result unsent, or with a pass that it never ran."
        likely = (
            likely or "neighbours wait for each other: both send, or one waits with a result still unsent."
        )
        text = re.sub(r"barrier\(\)( at [^\s,]+)?", "the meeting afterwards", text)
        expect(False, f"{what} ended in a deadlock: {text}", likely)


class Bench:
    def __init__(self, comm, name="1F1B", dtype=np.float64):
        self.comm, self.name, self.dtype, self.steps = comm, name, np.dtype(dtype), 0
        self.is_last, self.tolerance = comm.rank == comm.size - 1, 1e-9 if dtype == np.float64 else 1e-4
        self.stage = Stage(comm.rank, dtype)
        self.pipeline = Pipeline(self.stage, comm, schedule_of(name), Observations([], comm))

    def batch(self, number, rows):
        """(x, dy). A micro-batch of no rows is None."""
        rng = random("batch", self.steps, number)
        return [
            rng.normal(size=(rows, WIDTHS[s])).astype(self.dtype) if rows else None
            for s in (0, self.comm.size)
        ]

    def plain(self, x, dy):
        """In one process: (the output, this stage's gradient)."""
        weights, xs = [weight(stage, self.dtype) for stage in range(self.comm.size)], [x]
        for w in weights:
            xs.append(np.sin(xs[-1] @ w))
        for stage in range(self.comm.size - 1, self.comm.rank - 1, -1):
            inner = dy * np.cos(xs[stage] @ weights[stage])
            dy = inner @ weights[stage].T
        return xs[-1], xs[self.comm.rank].T @ inner

    def forward(self, number, rows, training, reuse=False):
        """Returns dy, if this stage knows it, and the caches."""
        x, dy = self.batch(number, rows)
        want, context = self.plain(x, dy)[0] if rows else None, nn.Context(training, draws={})
        result = self.pipeline.forward(x, context)
        context.draws.clear()
        if reuse and rows:
            x.fill(np.nan)
        expect(isinstance(result, tuple) and len(result) == 2, "forward must return the pair (y, caches).")
        if self.is_last and rows:
            likely = "the stages must take the micro-batches in the same order."
            expect_close(f"The y of micro-batch {number}", result[0], want, likely, tolerance=self.tolerance)
        else:
            expect(
                result[0] is None, "forward returned a y, but only the last stage has one, and only for an x."
            )
        return dy if self.is_last else None, result[1]

    def begin(self):
        self.steps += 1
        self.stage.start_step()
        self.comm.traffic.clear()

    def evaluate(self, sizes):
        self.begin()
        with ending(self.comm, "Evaluation"):
            for number, rows in enumerate(sizes):
                self.forward(number, rows, training=False)
        self.check_traffic(sizes, training=False)

    def step(self, sizes, *, marked=False, reuse=False, likely="", after_each=lambda: None):
        """Micro-batches of so many rows. If the last is `marked`, the step must be over before `drain`."""
        self.begin()
        comm, what = (
            self.comm,
            f"Step {self.steps}, of {len(sizes)} micro-batch(es) in the order {self.name},",
        )
        with ending(comm, what, likely):
            for number, rows in enumerate(sizes):
                owed = *self.forward(number, rows, True, reuse), rows, marked and number == len(sizes) - 1
                self.pipeline.backward(Owed(*owed))
                after_each()
            if not marked:
                self.pipeline.drain()
        with ending(comm, "A drain with nothing owed"):
            self.pipeline.drain()

        got, want = (
            " ".join(self.stage.passes),
            " ".join(order_of(self.name, comm.rank, comm.size, len(sizes))),
        )
        backwards = [word for word in self.stage.passes if word[0] == "B"]
        if len(backwards) < len(sizes):
            likely = (
                "`drain`, and a micro-batch marked `last`, must run every backward pass that is still owed."
            )
        elif backwards != sorted(backwards):
            likely = "backward passes must take the oldest micro-batch first."
        elif self.steps > 1:
            likely = "the schedule must start afresh in each step, and evaluation must not advance it."
        else:
            likely = "each pass uses up one instruction, and a backward pass runs as soon as it is next."
        expect(got == want, f"{what} ran\n  {got}, but should run\n  {want}.", likely)
        lasts = [False] * (len(sizes) - 1) + [marked]
        expect(
            self.stage.lasts == lasts, "The layers were told of the wrong `last` pass.", "use `run_backward`."
        )

        terms = [self.plain(*self.batch(number, rows))[1] for number, rows in enumerate(sizes) if rows]
        likely = "a backward pass got another micro-batch's dy, or not the dx of the stage behind."
        if np.isnan(self.stage.gradient).any():
            likely = "the caller filled x anew, and the first stage's cache still pointed to it."
        want = sum(terms, 0 * self.stage.weight)
        expect_close("The stage's gradient", self.stage.gradient, want, likely, tolerance=self.tolerance)
        self.check_traffic(sizes, training=True)

    def check_traffic(self, sizes, training):
        comm, stage = self.comm, self.comm.rank
        width = WIDTHS[stage + 1] * (not self.is_last) + WIDTHS[stage] * (training and stage > 0)
        want, sent = sum(sizes) * width * self.dtype.itemsize, comm.bytes_sent
        others = sorted(comm.traffic.keys() - {"send_receive", "send", "receive"})
        likely = "a collective makes all stages wait for the slowest. Talk only to neighbours."
        expect(not others, f"The stage called {', '.join(others)}.", likely)
        likely = (
            "each boundary passes one y forward and, in training, one dx back, as the `array` of a parcel."
        )
        expect(sent == want, f"The stage sent {sent:,} bytes of arrays, but should send {want:,}.", likely)

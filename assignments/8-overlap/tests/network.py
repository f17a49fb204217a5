"""A stand-in for the Communicator whose collectives end when a test lets them, so that order can be graded.

No right solution fails for being slow or fast: PATIENCE only ends a wait for what is never going to happen.
"""

import threading
import time

import numpy as np

from harness.checks import expect

PATIENCE = 10
MOMENT = 0.2  # How long a slow collective lasts: time for code that does not wait for it to run ahead.


class Network:
    """A group of one rank. An array of k + 1 numbers belongs to unit k.

    A collective notes (name, unit, "starts"), calls `hold(network, name, unit)`, does its work, and notes "ends".
    """

    rank, size = 0, 1

    def __init__(self, hold=lambda network, name, unit: None):
        self.hold, self.events, self.faults, self.running = hold, [], [], 0
        self.change = threading.Condition()

    def note(self, *event):
        with self.change:
            self.events.append(event)
            self.change.notify_all()

    def wait(self, event, problem, likely):
        with self.change:
            if not self.change.wait_for(lambda: event in self.events or self.faults, PATIENCE):
                self.fail(problem, likely)

    def fail(self, problem, likely):
        with self.change:
            self.faults.append((problem, likely))
            self.change.notify_all()

    def check(self):
        for problem, likely in self.faults:
            expect(False, problem, likely)

    def calls(self, moment="starts"):
        return [(name, unit) for name, unit, what in list(self.events) if what == moment]

    def all_reduce(self, x, out=None):
        return self.run("all_reduce", x, out)

    def reduce_scatter(self, x, out=None, *, accumulate=False):
        return self.run("reduce_scatter", x, out, accumulate)

    def all_gather(self, shard, out=None):
        return self.run("all_gather", shard, out)

    def run(self, name, x, out, accumulate=False):
        unit, self.running = x.size - 1, self.running + 1
        if self.running > 1:
            likely = "more than one thread makes collectives, so ranks may start them in different orders."
            self.fail(f"{name} started while another collective was running.", likely)
        if out is not None and threading.current_thread() is threading.main_thread():
            self.fail(
                f"{name} ran on the main thread.", "it was called at once, or only queued until `finish`."
            )
        self.note(name, unit, "starts")
        try:
            self.hold(self, name, unit)
        finally:
            self.running -= 1
        out = np.empty_like(x) if out is None else out
        out[...] = out + x if accumulate else x
        self.note(name, unit, "ends")
        return out


def slow(network, name, unit):
    time.sleep(MOMENT)


def is_freed(reference):
    """The other thread may need a moment to drop its own reference."""
    deadline = time.monotonic() + PATIENCE / 2
    while reference() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    return reference() is None

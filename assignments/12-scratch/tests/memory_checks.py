"""Count the arrays that a rank keeps alive."""

import time
import tracemalloc
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
from bench import DEEP, build, examples

from harness.checks import expect

SLACK = 150_000  # Bytes of activations and Python objects: less than a layer of DEEP.


def one_step(comm, model, widths, dtype, check=lambda call: None):
    """Two rounds and an update. `check` is called after each."""
    for number in range(2):
        model.accumulate(*examples(1, number, comm.rank, widths=widths, dtype=dtype), 2 * comm.size)
        check("accumulate")
    model.update(0.01, clip_norm=0.1)
    check("update")


def bytes_held(limit):
    """The bytes of all live arrays, counted again for two seconds if they reach `limit`.

    While the watchdog thread tells a waiting rank where this one is, it keeps a finished call's variables alive.
    """
    for pause in 0, 0.5, 1.5:
        time.sleep(pause)
        traces = tracemalloc.take_snapshot().traces
        held = sum(trace.size for trace in traces if trace.domain == np.lib.tracemalloc_domain)
        if held < limit:
            break
    return held


@contextmanager
def watching_memory(comm, widths, dtype, kept, peaks=None):
    """Yields a check for after each call. It counts every array that is alive, however it was made."""
    layers = [(inputs + 1) * outputs * np.dtype(dtype).itemsize for inputs, outputs in pairwise(widths)]
    state = 4 * sum(layers) / comm.size

    def check(call):
        peak, held = tracemalloc.get_traced_memory()[1], bytes_held(state + SLACK)
        problem = f"After {call} the rank holds {held:,} bytes, but four shards are {state:,.0f}."
        expect(held < state + SLACK, problem, kept[call])
        excess = (peak - state - SLACK) / max(layers)
        problem = f"During {call} the rank held {excess:.1f} whole layers beside its shards; 6 are allowed."
        expect(not peaks or excess < 6, problem, peaks and peaks[call])
        tracemalloc.reset_peak()

    build(comm, (2, 2), dtype)  # Whatever is imported on first use is not the model's.
    tracemalloc.start()
    try:
        yield check
    finally:
        tracemalloc.stop()


def check_is_sharded(comm, widths=DEEP, dtype=np.float64):
    likely = "whole layers are kept, or a shard is a slice of one, which keeps all of it alive."
    with watching_memory(comm, widths, dtype, {"__init__": likely}) as check:
        model = build(comm, widths, dtype)
        check("__init__")
    return model

"""Run a split layer and measure it. The expected values come from whole, plain layers."""

import re

import numpy as np

from harness.checks import expect, expect_close, random, remember
from minitrain import nn
from minitrain.comm import CollectiveMismatch
from stages import in_float32

CONTEXT = nn.Context()
WIDTH = 6  # Of the embedding, and of whichever side of a linear layer is not split.
NOT_SUMMED = "this is only the rank's own term; the other ranks' were never added."


def in_both_precisions(check, *arguments, **options):
    check(*arguments, dtype=np.float64, **options)
    with in_float32():
        check(*arguments, dtype=np.float32, **options)


def draw(name, shape, dtype):
    return random(name).normal(size=shape).astype(dtype)


def share(whole, comm, axis=-1, parts=1):
    """This rank's share of each part, as a new array."""
    pieces = [np.split(part, comm.size, axis)[comm.rank] for part in np.split(whole, parts, axis)]
    return np.ascontiguousarray(np.concatenate(pieces, axis))


def padded(whole, slices, axis):
    return np.pad(whole, [(0, -n % slices * (a == axis)) for a, n in enumerate(whole.shape)])


def same(what, got, want, likely, suspects=None):
    """In value, and then in type."""
    tolerance = 1e-9 if want.dtype == np.float64 else 1e-4
    expect_close(what, got, want, likely, suspects=suspects, tolerance=tolerance)
    got = np.asarray(got)
    expect(got.dtype == want.dtype, f"{what} is {got.dtype}, but the inputs are {want.dtype}.")


def measured(comm, function, *arguments):
    """(the result, the bytes that this rank sent, its calls in words). Array arguments must stay as they are."""
    name, copies = function.__name__, [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]
    comm.traffic.clear()
    try:
        result = function(*copies)
        # Otherwise a rank that skipped a collective would run ahead, and report wrong values.
        comm.with_own_counters().barrier()
    except CollectiveMismatch as error:
        if "barrier()" not in str(error):
            raise
        calls = re.sub(r"barrier\(\) at .*", f"had left {name}, and made no such call", str(error))
        expect(
            False,
            f"In {name}, {calls}",
            "a rank skipped a collective. It must call even with nothing to add.",
        )
    for given, original in zip(copies, arguments, strict=True):
        if isinstance(original, np.ndarray):
            expect(np.array_equal(given, original), f"{name} changed its argument in place.")
    calls = ", ".join(f"{traffic.calls} × {call}" for call, traffic in comm.traffic.items())
    return result, comm.bytes_sent, calls or "no collective of the group"


def expect_sent(comm, what, sent, calls, passes, array):
    """A pass is one all-gather or reduce-scatter of an array, and an all-reduce is two."""
    want = passes * array.nbytes * (comm.size - 1) / comm.size
    slack = passes * comm.size * array.itemsize  # For an array that does not divide among the ranks.
    likely = (
        "something is gathered or summed that this rank could do without, such as a weight, or each slice is sent "
        "by itself, or it travels in a wider type."
        if sent > want
        else "data went around the group's own calls, or in a narrower type."
    )
    problem = f"{what} sent {sent:,} bytes, but should send {want:,.0f}. It called {calls}."
    expect(abs(sent - want) <= slack, problem, likely)


def run(comm, layer, weights, x, dy):
    """Forward and backward as under ZeRO-3 in a pipeline: ((y, …), (dx, …), what was added to each gradient)."""
    parameters = {name: getattr(layer, name) for name in weights}
    for name, parameter in parameters.items():
        parameter.data = weights[name].copy()
    result, *cost = measured(comm, layer.forward, x, CONTEXT)
    expect(isinstance(result, tuple) and len(result) == 2, "forward must return the pair (y, cache).")
    y, cache = result
    layer.forward(x[::-1].copy(), CONTEXT)  # Another micro-batch comes in between.
    for name, parameter in parameters.items():
        parameter.data.fill(np.nan)
        parameter.data, parameter.grad = weights[name].copy(), np.ones_like(weights[name])
    yield y, *cost
    buffers = {name: parameter.grad for name, parameter in parameters.items()}
    dx, *cost = measured(comm, layer.backward, dy, cache)
    expect(dx is not None, "backward returned None instead of dx.")
    expect(
        not np.isnan(dx).any(), "dx holds NaN.", "the cache keeps the weights. Read them afresh in backward."
    )
    for name, parameter in parameters.items():
        likely = remember("`grad` is a view of a larger buffer, so add to it in place, with +=.")
        expect(parameter.grad is buffers[name], f"{name}.grad was replaced by another array.", likely)
    yield dx, *cost
    yield {name: buffer - 1 for name, buffer in buffers.items()}


def check_gradients(comm, added, wanted, likely, suspects=None):
    for name, want in wanted.items():
        known = {
            "the gradient was overwritten. Backward must add to it.": want - 1,
            "it was summed over the ranks, but every rank had all of it already.": want * comm.size,
            "nothing was added to it.": 0 * want,
        }
        same(f"What backward added to {name}.grad", added[name], want, likely, known | (suspects or {}))


def plain(layer, weights, x, dy):
    """(y, dx, the gradients) of a whole layer."""
    for name, values in weights.items():
        getattr(layer, name).data, getattr(layer, name).grad = values, np.zeros_like(values)
    y, cache = layer.forward(x, CONTEXT)
    return y, layer.backward(dy, cache), {name: getattr(layer, name).grad for name in weights}

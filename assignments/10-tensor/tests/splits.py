"""Split layers, and checks of them. The expected values come from whole, plain layers."""

import re

import numpy as np

from harness.checks import expect, expect_close, random, remember
from minitrain import nn
from minitrain.comm import CollectiveMismatch
from minitrain.parallel.slicing import Slicing, SplitParameter
from minitrain.parallel.tensor import ColumnParallelLinear, RowParallelLinear
from minitrain.parallel.vocabulary import SplitEmbedding, SplitLogits, SplitUnembedding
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


def linear_case(inputs, outputs, lead, bias, dtype):
    weights = {"weight": draw("W", (inputs, outputs), dtype), "bias": draw("b", outputs, dtype)}
    weights = weights if bias else {"weight": weights["weight"]}
    x, dy = draw("x", (*lead, inputs), dtype), draw("dy", (*lead, outputs), dtype)
    return weights, x, dy, plain(nn.Linear(inputs, outputs, bias=bias), weights, x, dy)


def check_column(comm, slices, *, dtype, gather=False, parts=1, lead=(3, 4), bias=True):
    """Returns dx."""
    weights, x, dy, (y, dx, gradients) = linear_case(WIDTH, 72, lead, bias, dtype)
    layer = ColumnParallelLinear(WIDTH, 72, bias=bias)
    layer.split(Slicing(slices, comm.size, comm), gather=gather, parts=parts)
    own, own_gradients = (
        {n: share(a, comm, -1, parts) for n, a in named.items()} for named in (weights, gradients)
    )
    own_y, own_dy = (share(array, comm, -1, parts) for array in (y, dy))
    passes = run(comm, layer, own, x, dy if gather else own_dy)
    order = f" With parts={parts}, cut and join the slices by parts too." if parts > 1 else ""

    got, sent, calls = next(passes)
    likely = remember(
        "y holds the columns of this rank's share in their order, with their bias; all ranks' if `gather`."
    )
    suspects = {"the bias was not added.": own_y - own.get("bias", np.nan)}
    same(f"y (gather={gather})", got, y if gather else own_y, likely + order, suspects)
    expect_sent(comm, "forward", sent, calls, int(gather), y)

    got, sent, calls = next(passes)
    likely = remember("a share's gradient needs x, from the cache, and the rank's own columns of dy.")
    check_gradients(comm, next(passes), own_gradients, likely + order)
    suspects = {NOT_SUMMED: own_dy @ own["weight"].T} if comm.size > 1 else {}
    same("dx", got, dx, remember("every slice read all of x, so each has a term in dx.") + order, suspects)
    if slices == comm.size or comm.size != 3:
        expect_sent(comm, "backward", sent, calls, 2, x)
    return got


def check_row(comm, slices, *, dtype, gather=False, lead=(3, 4), bias=True):
    """Returns y."""
    weights, x, dy, (y, dx, gradients) = linear_case(72, WIDTH, lead, bias, dtype)
    layer = RowParallelLinear(72, WIDTH, bias=bias)
    layer.split(Slicing(slices, comm.size, comm), gather=gather)
    own, own_gradients = (
        named | {"weight": share(named["weight"], comm, 0)} for named in (weights, gradients)
    )
    passes = run(comm, layer, own, x if gather else share(x, comm), dy)

    result, sent, calls = next(passes)
    b, term = weights.get("bias", np.nan), share(x, comm) @ own["weight"]
    suspects = {
        "the bias was added once for each slice. It is whole on every rank.": y + (slices - 1) * b,
        "the bias was added once for each rank. It is whole on every rank.": y + (comm.size - 1) * b,
        "the bias was not added.": y - b,
        NOT_SUMMED: term + weights.get("bias", 0),
    }
    same(
        f"y (gather={gather})",
        result,
        y,
        remember("each slice of rows meets its own features of x."),
        suspects,
    )
    if slices == comm.size or comm.size != 3:
        expect_sent(comm, "forward", sent, calls, 2, y)

    got, sent, calls = next(passes)
    likely = remember("the gradients need the rank's own features of x, from the cache, and all of dy.")
    check_gradients(comm, next(passes), own_gradients, likely)
    likely = remember("dx has the features that x had: this rank's, or all ranks' if `gather`.")
    same(f"dx (gather={gather})", got, dx if gather else share(dx, comm), likely)
    expect_sent(comm, "backward", sent, calls, int(gather), x)
    return result


def split_table(comm, slices, vocabulary):
    return SplitParameter(nn.Embedding(vocabulary, WIDTH).weight, Slicing(slices, comm.size, comm), axis=0)


def check_embedding(comm, slices, vocabulary, tokens, *, dtype):
    table, dy = draw("W", (vocabulary, WIDTH), dtype), draw("dy", (*tokens.shape, WIDTH), dtype)
    y, _, gradients = plain(nn.Embedding(vocabulary, WIDTH), {"weight": table}, tokens, dy)
    layer = SplitEmbedding(vocabulary, WIDTH)
    layer.weight = split_table(comm, slices, vocabulary)
    own = share(padded(table, slices, 0), comm, 0)
    passes = run(comm, layer, {"weight": own}, tokens, dy)

    got, sent, calls = next(passes)
    mine = tokens // len(own) == comm.rank
    likely = remember(
        "a token has its row on one rank alone. Mind the offset, and that NumPy accepts a negative index."
    )
    same("The embedding's y", got, y, likely, {NOT_SUMMED: y * mine[..., None]})
    expect_sent(comm, "The embedding's forward", sent, calls, 2, y)

    got, sent, calls = next(passes)
    once = np.zeros_like(table)
    once[tokens] += dy
    want, once = (share(padded(array, slices, 0), comm, 0) for array in (gradients["weight"], once))
    likely = remember("only the tokens whose rows this rank holds add to its gradient.")
    suspects = {"a repeated token was counted once.": once}
    check_gradients(comm, next(passes), {"weight": want}, likely, suspects)
    expect_close("The embedding's dx", got, np.zeros(tokens.shape), remember("tokens have no gradient."))
    expect_sent(comm, "The embedding's backward", sent, calls, 0, y)


def check_head(comm, slices, vocabulary, *, dtype):
    """Returns dx."""
    table, x = draw("W", (vocabulary, WIDTH), dtype), draw("x", (3, 4, WIDTH), dtype)
    dy, embedding = draw("dy", (3, 4, vocabulary), dtype), nn.Embedding(vocabulary, WIDTH)
    y, dx, gradients = plain(nn.Unembedding(embedding), {"weight": table}, x, dy)
    layer = SplitUnembedding(embedding)
    layer.weight = split_table(comm, slices, vocabulary)
    own, want = (share(padded(array, slices, 0), comm, 0) for array in (table, gradients["weight"]))
    own_y, own_dy = (share(padded(array, slices, 2), comm) for array in (y, dy))
    passes = run(comm, layer, {"weight": own}, x, own_dy)

    got, sent, calls = next(passes)
    same(
        "The head's y",
        got,
        own_y,
        remember("the logits stay split: one for each row of the share, padding included."),
    )
    expect_sent(comm, "The head's forward", sent, calls, 0, y)

    got, sent, calls = next(passes)
    check_gradients(
        comm, next(passes), {"weight": want}, remember("the weight is (V/T, C), the transpose of a Linear's.")
    )
    suspects = {NOT_SUMMED: own_dy @ own} if comm.size > 1 else {}
    same("The head's dx", got, dx, remember("every slice read all of x, so each has a term in dx."), suspects)
    if slices == comm.size or comm.size != 3:
        expect_sent(comm, "The head's backward", sent, calls, 2, x)
    return got


def split_logits(comm, slices, z):
    """The padding's logits are 0, as its rows of zeros give."""
    return SplitLogits(share(padded(z, slices, 2), comm), split_table(comm, slices, z.shape[2]))


def expect_few_numbers(comm, what, sent, calls, positions):
    allowed = 4 * comm.size * 8 * positions
    problem = (
        f"{what} sent {sent:,} bytes for {positions} positions, but may send {allowed:,}. It called {calls}."
    )
    expect(
        sent <= allowed, problem, "whole logits were gathered, or something else as long as the vocabulary."
    )


def check_loss(comm, slices, z, targets, likely, *, dtype):
    """Returns the losses, and this rank's share of their gradient."""
    z = z.astype(dtype)
    logits, (losses, dz) = split_logits(comm, slices, z), nn.token_cross_entropy(z, targets)
    before = logits.share.copy()
    with np.errstate(all="ignore"):
        result, sent, calls = measured(comm, logits.cross_entropy, targets)
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], SplitLogits)
    expect(is_pair, "cross_entropy must return the pair (losses, SplitLogits(dz, self.weight)).")
    expect(np.array_equal(logits.share, before), "cross_entropy changed `share` in place.")
    summed = "the positions were summed. A window's loss is their mean."
    suspects = {summed: losses * z.shape[1]}
    if z.shape[2] % slices:
        unmasked = nn.token_cross_entropy(padded(z, slices, 2), targets)[0]
        suspects["the padding of the vocabulary got a probability."] = unmasked
    expect(np.isfinite(result[0]).all(), "The losses are not finite.", likely)
    same("The losses", result[0], losses, likely, suspects)
    want = share(padded(dz, slices, 2), comm)
    likely = remember(
        "the softmax is over all ranks' logits, and only the rank that holds a target subtracts its 1."
    )
    same("The logits' gradient", result[1].share, want, likely, {summed: want * z.shape[1]})
    expect_few_numbers(comm, "cross_entropy", sent, calls, targets.size)
    return result[0], result[1].share


def check_argmax(comm, slices, z, likely):
    logits = split_logits(comm, slices, z)
    got, sent, calls = measured(comm, logits.argmax)
    suspects = {
        "the padding of the vocabulary won.": padded(z, slices, 2).argmax(axis=-1),
        "this is a place in a rank's share, not a token.": z.argmax(axis=-1) % logits.share.shape[-1],
    }
    expect_close("argmax", got, z.argmax(axis=-1), likely, suspects=suspects)
    expect_few_numbers(comm, "argmax", sent, calls, z[..., 0].size)

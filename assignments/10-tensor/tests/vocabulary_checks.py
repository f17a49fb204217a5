"""Checks of the split embedding, head and loss, against whole ones."""

import numpy as np
from splits import (
    NOT_SUMMED,
    WIDTH,
    check_gradients,
    draw,
    expect_sent,
    measured,
    padded,
    plain,
    run,
    same,
    share,
)

from harness.checks import expect, expect_close, remember
from minitrain import nn
from minitrain.parallel.slicing import Slicing, SplitParameter
from minitrain.parallel.vocabulary import SplitEmbedding, SplitLogits, SplitUnembedding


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

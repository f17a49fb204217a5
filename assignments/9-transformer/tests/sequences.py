"""What the tests of this assignment share."""

import tracemalloc

import numpy as np

from harness.checks import expect, expect_close, random, remember
from layers import TRAINING, output, prepared
from minitrain import nn


def measured(function):
    """(its result, the bytes that it left alive, the most that it had alive)."""
    tracemalloc.start()
    try:
        return function(), *tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def check_embedding(tokens, count, features=3):
    layer = prepared(nn.Embedding(count, features))
    hot = tokens[..., None] == np.arange(count)
    expect_close(
        "y", output(layer, tokens), hot @ layer.weight.data, remember("token t gets row t of the table.")
    )

    _, cache = layer.forward(tokens, TRAINING)
    layer.forward(0 * tokens, TRAINING)  # Another micro-batch comes in between.
    dy, gradient = random("dy").normal(size=(*tokens.shape, features)), layer.weight.grad
    gradient[...] = 1
    dx = layer.backward(dy.copy(), cache)
    expect(
        layer.weight.grad is gradient,
        "weight.grad was replaced by another array.",
        remember("add to it in place."),
    )
    want, once = hot.reshape(-1, count).T @ dy.reshape(-1, features), np.zeros((count, features))
    once[tokens] = dy
    suspects = {
        "a repeated token is counted once. With repeated indices, `a[i] += b` keeps only the last.": once,
        "the gradient was overwritten. Backward must add to it.": want - 1,
    }
    likely = remember("row t gets the dy of every place that has token t. Keep the tokens in the cache.")
    expect_close("What backward added to weight.grad", gradient - 1, want, likely, suspects=suspects)
    expect_close(
        "dx", dx, np.zeros(tokens.shape), remember("tokens have no gradient: return zeros of their shape.")
    )


def attended(x, heads, scale=None, visible=lambda place: place + 1, factors=None):
    """One token of one head at a time. `factors` are what dropout multiplies the weights by."""
    width = x.shape[2] // 3
    depth, y = width // heads, np.zeros((*x.shape[:2], width))
    for example, head, place in np.ndindex(len(x), heads, x.shape[1]):
        columns, seen = np.arange(head * depth, (head + 1) * depth), slice(visible(place))
        q, k, v = (x[example][:, part * width + columns] for part in range(3))
        scores = np.array([np.dot(q[place], key) for key in k[seen]]) * (scale or depth**-0.5)
        weights = np.exp(scores - np.logaddexp.reduce(scores))
        if factors is not None:
            weights = weights * factors[example, head, place, seen]
        y[example, place, columns] = np.dot(weights, v[seen])
    return y


def token_losses(logits, targets):
    """(N, L)."""
    return np.logaddexp.reduce(logits, axis=2) - np.take_along_axis(logits, targets[..., None], 2)[..., 0]

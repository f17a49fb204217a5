"""Checks that any layer must pass. Gradients are compared with finite differences of the layer's own forward."""

import numpy as np

from harness.checks import expect, expect_close, random, remember
from minitrain import nn

TRAINING = nn.Context()


def prepared(layer):
    """In float64 and with random parameters, since zeros and ones hide mistakes."""
    layer.initialize(0, np.float64)
    for name, parameter in layer.named_parameters().items():
        parameter.data[...] = random(name).normal(size=parameter.shape)
    return layer


def output(layer, x, context=TRAINING):
    given = x.copy()
    result = layer.forward(given, context)
    expect(isinstance(result, tuple) and len(result) == 2, "forward must return the pair (y, cache).")
    expect_close("x after forward", given, x, "forward changed its input in place.")
    return result[0]


def slopes(loss, values):
    """How `loss()` changes with each element of `values`."""
    result = np.zeros(values.shape)
    for index in np.ndindex(values.shape):
        original = values[index]
        for step in (1e-6, -1e-6):
            values[index] = original + step
            result[index] += loss() / (2 * step)
        values[index] = original
    return result


def check_backward(layer, x, likely, context=TRAINING):
    """`likely` has the usual mistake for "dx" and for each parameter's name."""
    parameters = layer.named_parameters()
    dy = random("dy").normal(size=np.shape(output(layer, x, context)))

    def loss():
        return np.sum(layer.forward(x, context)[0] * dy)

    wanted = {name: slopes(loss, parameter.data) for name, parameter in parameters.items()}
    _, cache = layer.forward(x.copy(), context)
    layer.forward(random("other").normal(size=x.shape), context)  # Another micro-batch comes in between.
    for parameter in parameters.values():
        # As under ZeRO-3: the weights have moved since forward, and the old buffer is gone.
        old, parameter.data = parameter.data, parameter.data.copy()
        old.fill(np.nan)
        parameter.grad[...] = 1
    buffers, given = {name: parameter.grad for name, parameter in parameters.items()}, dy.copy()
    dx = layer.backward(given, cache)

    expect_close("dy after backward", given, dy, "backward changed dy in place.")
    expect(dx is not None, "backward returned None instead of dx.")
    expect(
        not np.isnan(dx).any(), "dx holds NaN.", "the cache keeps the weights. Read them afresh in backward."
    )
    for name, want in wanted.items():
        replaced = remember("`grad` is a view of a larger buffer, so add to it in place, with +=.")
        expect(
            parameters[name].grad is buffers[name], f"{name}.grad was replaced by another array.", replaced
        )
        suspects = {
            "the gradient was overwritten. Backward must add to it.": want - 1,
            "this is the mean over the examples. Backward takes the sum.": want / len(x),
            "nothing was added to it.": 0 * want,
        }
        what, added = f"What backward added to {name}.grad", buffers[name] - 1
        expect_close(what, added, want, _or_on_self(likely.get(name, "")), suspects=suspects, tolerance=1e-5)
    expect_close("dx", dx, slopes(loss, x), _or_on_self(likely["dx"]), tolerance=1e-5)


def _or_on_self(likely):
    if not likely:
        return "forward kept something on self instead of in the cache."
    return f"{likely} Check also whether forward kept something on self instead of in the cache."


def check_keeps_float32(layer, x, backward=True):
    layer.initialize(0, np.float32)
    y, cache = layer.forward(x.astype(np.float32), TRAINING)
    results = {"y": y} | ({"dx": layer.backward(np.ones(y.shape, np.float32), cache)} if backward else {})
    for name, array in results.items():
        likely = remember("np.zeros and np.ones make float64 unless they are given x's dtype.")
        expect(array.dtype == np.float32, f"For float32 inputs, {name} is {array.dtype}.", likely)


class Stretch(nn.Layer):
    """y = sin(a·x), with one parameter. It lets containers be tested without your other layers."""

    def __init__(self):
        self.a = nn.Parameter((1,), nn.init.constant(1))

    def forward(self, x, context):
        return np.sin(self.a.data * x) + (0 if context.training else 1), x

    def backward(self, dy, cache):
        inner = dy * np.cos(self.a.data * cache)
        self.a.grad += np.sum(inner * cache)
        return inner * self.a.data

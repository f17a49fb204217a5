"""A mixture that runs every expert on every token, for comparison."""

import numpy as np

from harness.checks import expect, expect_close, random, remember
from layers import slopes
from minitrain import nn

WIDTH = 3


def softmax(logits):
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def likeliest(p, active):
    rows = [
        sorted(sorted(range(len(row)), key=lambda e: -row[e])[:active]) for row in p.reshape(-1, p.shape[-1])
    ]
    return np.array(rows, int).reshape(*p.shape[:-1], active)


def mixture(experts, active, balance, dtype=np.float64):
    layer = nn.MixtureOfExperts(
        WIDTH, [nn.Linear(WIDTH, WIDTH) for _ in range(experts)], active=active, balance=balance
    )
    layer.initialize(0, dtype)
    for name, parameter in layer.named_parameters().items():
        parameter.data[...] = random(name).normal(size=parameter.shape)
        parameter.grad[...] = 0
    return layer


def check_backward(layer, shape, likely, weight=1.0):
    """Against finite differences of Σ y·dy + `weight` · the balance term. `likely` is for the router's share."""
    x, dy = random("x", shape).normal(size=(2, *shape, WIDTH))
    router, experts, routed_x = layer.router.weight, list(layer.experts.layers.values()), x.copy()
    gates = np.zeros((*shape, layer.count))
    np.put_along_axis(gates, likeliest(softmax(x @ router.data), layer.active), 1, axis=-1)

    def loss(weight=weight):
        p = softmax(routed_x @ router.data)
        y = sum(
            (p * gates)[..., e, None] * (x @ one.weight.data + one.bias.data) for e, one in enumerate(experts)
        )
        f, mean_p = (each.reshape(-1, layer.count).mean(axis=0) for each in (gates / layer.active, p))
        return (y * dy).sum() + weight * layer.balance * layer.count * f @ mean_p

    context, given = nn.Context(), dy.copy()
    _, cache = layer.forward(x.copy(), context)
    layer.forward(-x, nn.Context())  # Another micro-batch comes in between.
    for term in context.loss_terms.values():
        term.gradient = weight
    dx = layer.backward(given, cache)
    expect(np.array_equal(given, dy), "backward changed dy in place.")

    rule = remember(
        "an expert's dy is the token's dy times p, in the order of the rows that the expert was given."
    )
    for number, expert in enumerate(experts):
        want = slopes(loss, expert.weight.data)
        expect_close(f"Expert {number}'s weight.grad", expert.weight.grad, want, rule, tolerance=1e-5)
    suspects = {"the router's backward pass was never run.": 0 * router.data}
    if layer.balance:
        suspects["the balance term has no gradient."] = slopes(lambda: loss(0), router.data)
        suspects["`term.gradient` is left out."] = slopes(lambda: loss(1), router.data)
    want = slopes(loss, router.data)
    expect_close("The router's weight.grad", router.grad, want, likely, suspects=suspects, tolerance=1e-5)
    through_experts = slopes(loss, x)
    rule = remember("dx is the sum of what the token's k experts and the router return.")
    suspects = {"dx lacks the router's share.": through_experts}
    expect_close("dx", dx, through_experts + slopes(loss, routed_x), rule, suspects=suspects, tolerance=1e-5)

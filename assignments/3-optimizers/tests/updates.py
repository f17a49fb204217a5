"""Run an optimiser for a few steps. The expected values are closed forms, not a second optimiser."""

import numpy as np

from harness.checks import expect, expect_close, random, remember

STEPS = 4


def example(scale=1.0):
    """(the first weights, each step's gradient, each step's rate)."""
    rng = random("updates")
    return rng.normal(size=6), scale * rng.normal(size=(STEPS, 6)), rng.uniform(0.05, 0.2, size=(STEPS, 1))


def faded_sums(values, factor):
    """Row t is Σᵢ factor^(t − i) · values[i], over i ≤ t."""
    return np.array([sum(factor ** (t - i) * values[i] for i in range(t + 1)) for t in range(STEPS)])


def adam_directions(gradients, beta1=0.9, beta2=0.999, eps=1e-8, corrected=True):
    """A corrected moment is a weighted mean of the gradients so far."""

    def mean(values, beta):
        return faded_sums(values, beta) / (
            faded_sums(np.ones((STEPS, 1)), beta) if corrected else 1 / (1 - beta)
        )

    return mean(gradients, beta1) / (np.sqrt(mean(gradients**2, beta2)) + eps)


def trajectory(rule, start, gradients, rates, decay=True):
    """The weights after each step. As under ZeRO, the rule sees two slices of larger arrays in turn."""
    weights, state, history = start.copy(), {name: np.zeros_like(start) for name in rule.state_names}, []
    for count, (gradient, (lr,)) in enumerate(zip(gradients, rates, strict=True), 1):
        given = gradient.copy()
        for part in (slice(0, 2), slice(2, 6)):
            views = {name: array[part] for name, array in state.items()}
            rule.update(weights[part], given[part], views, lr=float(lr), count=count, decay=decay)
        expect_close("The gradient after the update", given, gradient, "it was changed in place.")
        in_place = remember(
            "assigning to a name or a dict entry makes a new array. Use -=, *=, += or [...] =."
        )
        for name, moved in {"weights": weights - start, **state}.items():
            expect(moved.any(), f"The update did not change the caller's `{name}`.", in_place)
        history.append(weights.copy())
    return np.array(history)


def check_directions(rule, directions, likely, suspects=None, scale=1.0):
    """Step t must move the weights by −lr · directions[t]."""
    start, gradients, rates = example(scale)
    taken = -np.diff([start, *trajectory(rule, start, gradients, rates)], axis=0) / rates
    what = "The update divided by −lr, by [step from 0, weight],"
    expect_close(what, taken, directions, likely, suspects=suspects, tolerance=1e-7)
    narrow = trajectory(rule, start.astype(np.float32), gradients.astype(np.float32), rates)
    want, likely = start - np.cumsum(rates * directions, axis=0), "it is right in float64 only."
    expect_close("The float32 weights, by [step from 0, weight],", narrow, want, likely, tolerance=1e-4)

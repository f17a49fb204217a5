"""Check a hand-written backward pass, or a loss, against finite differences of its forward pass."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from minitrain.errors import UsageError, warn
from minitrain.nn.arrays import Array
from minitrain.nn.checks.finite_differences import Slopes
from minitrain.nn.checks.layer_rules import Call, Watch, is_differentiable, same, title
from minitrain.nn.containers import replay
from minitrain.nn.forward_context import Context
from minitrain.nn.layer import Layer
from minitrain.nn.losses import Loss
from minitrain.randomness import generator


class _OnlyKinksError(AssertionError):
    """Nothing could be compared, which is the input's fault and not the layer's."""


def check_gradients(
    layer: Layer,
    x: Array,
    *,
    context: Context | None = None,
    seed: int = 0,
    tolerance: float = 1e-6,
    samples: int = 40,
) -> dict[str, float]:
    """Return the relative error for "input" and each parameter; raise AssertionError above `tolerance`.

    With L = Σ y·r for a random r, plus a random multiple of each term from `add_loss`,
    backward(r) must match (L(v + ε) − L(v − ε)) / 2ε for `samples` entries v
    of each tensor. The check runs on fresh float64 parameters, jittered since zeros and ones hide mistakes.
    A broken rule fails too, and in a model of several layers the message names the first faulty one.
    """
    if not isinstance(layer, Layer):
        raise TypeError(f"check_gradients takes an nn.Layer, not {layer!r}; for a loss, use nn.check_loss")
    context = replace(context or Context(), loss_terms={})
    rng = generator("gradient check", seed)
    with _borrowed(layer):
        layer.initialize(seed, np.float64)
        for parameter in layer.named_parameters().values():
            parameter.data += 0.1 * rng.standard_normal(parameter.shape)
        calls = _check_rules(layer, _own_copy(x), context, rng)
        try:
            return _compare(layer, _own_copy(x), context, rng, tolerance, samples)
        except AssertionError as whole:
            failure = whole
        for call in calls:  # Inner layers come first, each with the input that it had.
            if call.layer is not layer:
                with suppress(_OnlyKinksError):
                    _compare(call.layer, _own_copy(call.x), call.context, rng, tolerance, samples)
        raise failure


def check_loss(
    loss: Loss, outputs: Array, targets: Array, *, seed: int = 0, tolerance: float = 1e-6, samples: int = 40
) -> float:
    """Return the gradient's relative error; raise AssertionError above `tolerance`, or for a broken rule.

    `loss(outputs, targets)` must return one loss per example, and the gradient of their sum.
    """
    who = getattr(loss, "__name__", type(loss).__name__)
    outputs, targets = np.array(outputs, np.float64, order="C"), np.asarray(targets)
    if outputs.ndim == 0 or len(outputs) < 2:
        raise UsageError("check_loss needs at least two examples, to tell a sum from a mean")
    given = outputs.copy(), targets.copy()
    result = loss(*given)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise AssertionError(f"{who} must return the pair (losses, gradient)")
    losses, gradient = map(np.array, result)
    if not (same(given[0], outputs) and same(given[1], targets)):
        raise AssertionError(f"{who} changed its arguments in place")
    if losses.shape != (len(outputs),):
        raise AssertionError(
            f"{who} must return one loss per example: shape {(len(outputs),)}, not {losses.shape}"
        )
    if gradient.shape != outputs.shape:
        raise AssertionError(f"the gradient of {who} has shape {gradient.shape}, not {outputs.shape}")
    if not same(np.array(loss(outputs, targets)[0]), losses):
        raise AssertionError(f"{who} gave other losses for the same arguments")

    chosen = generator("loss check", seed).permutation(outputs.size)[:samples]
    slopes = Slopes(lambda: np.array(loss(outputs, targets)[0]), outputs, chosen)
    error = _error(slopes, gradient, tolerance, "the outputs")
    if not error <= tolerance:
        message = f"{who} has the wrong gradient (relative error {error:.1e})"
        if any(_fits(slopes, gradient * count, tolerance) for count in (len(outputs), outputs.size)):
            message += ": it is that of a mean, not of the sum. Training divides by the batch size itself"
        raise AssertionError(message)
    if not np.allclose(loss(outputs[1:], targets[1:])[0], losses[1:]):
        warn(f"in {who}, an example's loss depends on the rest of the batch, and so on the micro-batch size")
    return error


def _check_rules(layer: Layer, x: Array, context: Context, rng: np.random.Generator) -> list[Call]:
    """Two forward passes and a backward one, watched. Returns the layers' uses in the first."""
    watch = Watch()
    with watch.over(layer):
        replay(layer, x, context)
        calls = list(watch.calls)
        y, cache = replay(layer, x, context)
        for first, second in zip(calls, watch.calls[len(calls) :], strict=False):
            if not same(first.y, second.y):
                raise AssertionError(
                    f"{title(first.layer, 'forward')} gave another output for the same input and context. It "
                    "must change no state, and key its randomness by the context, not draw from np.random"
                )
        layer.backward(np.asarray(rng.standard_normal(np.shape(y))), cache)
    return calls


def _compare(
    layer: Layer, x: Array, context: Context, rng: np.random.Generator, tolerance: float, samples: int
) -> dict[str, float]:
    parameters = layer.named_parameters().values()
    # Gradients start from noise, so that a backward that overwrites them fails.
    start = {parameter.name: np.asarray(rng.standard_normal(parameter.shape)) for parameter in parameters}
    for parameter in parameters:
        parameter.grad[...] = start[parameter.name]
    context = replace(context, loss_terms={})
    y, cache = replay(layer, x, context)
    if not is_differentiable(np.asarray(y)):
        return {}
    r = np.asarray(rng.standard_normal(y.shape))
    for term in context.loss_terms.values():
        term.gradient = rng.uniform(2, 3)  # Not 1, so that a backward that ignores it fails.

    def summands() -> Array:
        y, _ = replay(layer, x, context)  # This also gives each term its new value.
        return np.append(y * r, [term.gradient * term.value for term in context.loss_terms.values()])

    dx = layer.backward(r.copy(), cache)
    tensors = {
        p.name: (p.data, p.grad - start[p.name])
        for p in parameters
        if not (p.frozen and same(p.grad, start[p.name]))  # A layer is free to skip a frozen one.
    }
    if is_differentiable(x) and layer.needs_input_gradient:
        tensors["input"] = (x, np.array(dx))

    errors, wrong = {}, []
    for name, (values, gradient) in tensors.items():
        if gradient.shape != values.shape:
            shapes = f"has shape {gradient.shape}, not {values.shape}"
            raise AssertionError(f"{title(layer, 'backward')}: the gradient of {name} {shapes}")
        slopes = Slopes(summands, values, rng.permutation(values.size)[:samples])
        errors[name] = _error(slopes, gradient, tolerance, name)
        if not errors[name] <= tolerance:
            why = ""
            if name in start and _fits(slopes, gradient + start[name], tolerance):
                why = ": it overwrites grad, and must add to it with +="
            elif name in start and not gradient.any():
                why = ": it adds nothing to grad"
            wrong.append(f"{name} (relative error {errors[name]:.1e}{why})")
    if wrong:
        raise AssertionError(f"{title(layer, 'backward')} has the wrong gradient for {', '.join(wrong)}")
    return errors


def _error(slopes: Slopes, gradient: Array, tolerance: float, name: str) -> float:
    if (error := slopes.error(gradient, tolerance)) is None:
        raise _OnlyKinksError(
            f"no gradient of {name} can be checked: each entry tried is on a kink. Use random inputs"
        )
    return error


def _fits(slopes: Slopes, gradient: Array, tolerance: float) -> bool:
    return (error := slopes.error(gradient, tolerance)) is not None and error <= tolerance


def _own_copy(x: Array) -> Array:
    x = np.asarray(x)
    return x.astype(np.float64 if is_differentiable(x) else x.dtype, order="C")


@contextmanager
def _borrowed(model: Layer) -> Iterator[None]:
    """Put every attribute back afterwards, since an Engine may hold the model. A new model stays initialised."""
    parameters, buffers = model.named_parameters().values(), model.named_buffers().values()
    # Under ZeRO-3 a parameter in use has no data, but it has a name.
    is_new = bool(parameters) and not any(p.name or hasattr(p, "data") for p in parameters)
    members: list[Any] = [*model.named_layers().values(), *parameters, *buffers]
    saved = [(member, dict(vars(member))) for member in members if member.name or not is_new]
    for buffer in buffers:
        buffer.observations = deque(maxlen=buffer.observations.maxlen)
    try:
        yield
    finally:
        for buffer in buffers:
            buffer.observations.clear()
        for member, attributes in saved:
            vars(member).clear()
            vars(member).update(attributes)
        if is_new:
            model.reset_parameters()  # The check's values are no place to start training from.

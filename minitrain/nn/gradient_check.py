"""Check a hand-written backward pass against finite differences of the forward pass."""

import numpy as np

from minitrain.nn.arrays import Array
from minitrain.nn.layer import Context, Layer
from minitrain.randomness import generator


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

    With L = Σ y·r for a random r, backward(r) must match (L(v + ε) − L(v − ε)) / 2ε for `samples` entries v
    of each tensor. The layer is initialised afresh in float64 and its parameters are jittered, since zeros
    and ones hide mistakes. Gradients start from noise, so a backward that overwrites them fails too.
    """
    epsilon = 1e-6
    context = context or Context()
    rng = generator("gradient check", seed)
    layer.initialize(seed, np.float64)
    parameters = layer.named_parameters()
    start = {}
    for name, parameter in parameters.items():
        parameter.data += 0.1 * rng.standard_normal(parameter.shape)
        start[name] = rng.standard_normal(parameter.shape)
        parameter.grad += start[name]

    x = np.asarray(x)
    differentiable = x.dtype.kind not in "iub"  # Integers, such as an embedding's indices, have no gradient.
    x = x.astype(np.float64, order="C") if differentiable else x
    y, cache = layer.forward(x, context)
    r = np.asarray(rng.standard_normal(y.shape))
    dx = layer.backward(r.copy(), cache)
    tensors = {name: (p.data, p.grad - start[name]) for name, p in parameters.items()}
    if differentiable:
        tensors["input"] = (x, dx)

    def slope(values: Array, index: int) -> float:
        original, losses = values.flat[index], []
        for step in (epsilon, -epsilon):
            values.flat[index] = original + step
            losses.append(layer.forward(x, context)[0] * r)
        values.flat[index] = original
        return float(np.sum(losses[0] - losses[1])) / (2 * epsilon)

    errors = {}
    for name, (values, gradient) in tensors.items():
        if np.shape(gradient) != values.shape:
            raise AssertionError(f"the gradient of {name} has shape {np.shape(gradient)}, not {values.shape}")
        chosen = rng.permutation(values.size)[:samples]
        numeric = np.array([slope(values, index) for index in chosen])
        # The floor keeps rounding noise from counting against a gradient that is truly zero.
        errors[name] = float(np.abs(gradient.flat[chosen] - numeric).max() / max(np.abs(numeric).max(), 0.1))
    wrong = [
        f"{name} (relative error {error:.1e})" for name, error in errors.items() if not error <= tolerance
    ]
    if wrong:
        raise AssertionError(f"{type(layer).__name__}.backward has the wrong gradient for {', '.join(wrong)}")
    return errors

import numpy as np

from harness.checks import expect, random
from minitrain.optim import Adam
from minitrain.optim.loss_scale import LossScale


def test_a_loss_whose_gradient_underflows_in_float16_is_minimised():
    """The gradient of 10⁻⁹·½|w − target|² is all zeros in float16, and infinite at the first scale."""
    target = random("target").uniform(1, 2, size=8).astype(np.float32)
    weights, state = np.zeros_like(target), {name: np.zeros_like(target) for name in Adam.state_names}
    rule, scale, updates = Adam(eps=1e-16), LossScale(2.0**50, growth_interval=20), 0
    for _ in range(400):
        with np.errstate(over="ignore"):
            stored = (1e-9 * scale.value * (weights - target)).astype(np.float16)
        finite = bool(np.isfinite(stored).all())
        if finite:
            updates += 1
            gradient = stored.astype(np.float32) / scale.value
            rule.update(weights, gradient, state, lr=0.05, count=updates, decay=False)
        scale.update(finite)
    expect(
        updates > 350,
        f"Only {updates} of 400 steps were finite.",
        "the scale does not fall, or grows too soon.",
    )
    expect(scale.value > 2.0**50, f"The scale ended at {scale.value:g}.", "it does not grow back.")
    distance = np.abs(weights - target).max()
    expect(distance < 1e-3, f"The weights ended {distance:.3g} from the minimum.", "Adam's step is wrong.")

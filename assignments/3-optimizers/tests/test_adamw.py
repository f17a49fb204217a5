import numpy as np
import pytest
from updates import adam_directions, example, trajectory

from harness.checks import expect_close
from minitrain.optim import AdamW


@pytest.mark.parametrize("decay", [True, False])
def test_the_decay_is_on_top_of_adams_step(decay):
    start, gradients, rates = example()
    path = np.array([start, *trajectory(AdamW(0.3), start, gradients, rates, decay)])
    beyond_adam = -np.diff(path, axis=0) / rates - adam_directions(gradients)
    suspects = {
        "the `decay` argument was ignored.": 1 + 0.3 * path[:-1] * (not decay),
        "the decay was not multiplied by lr.": 1 + 0.3 * path[:-1] / rates,
    }
    likely = "the decay was added to the gradient, or taken from the weights after Adam's step."
    what = "1 + (the update beyond Adam's, divided by −lr)"
    expect_close(
        what, 1 + beyond_adam, 1 + 0.3 * path[:-1] * decay, likely, suspects=suspects, tolerance=1e-7
    )

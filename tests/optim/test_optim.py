"""Two steps of each rule, worked by hand from its equations."""

import math

import numpy as np
import pytest

from minitrain.optim import SGD, Adam, AdamW, schedules
from minitrain.optim.clipping import clip_factor
from minitrain.optim.loss_scale import LossScale

M2, V2 = 0.9 * 0.2 - 0.1, 0.999 * 0.004 + 0.001  # Adam's moments after gradients 2 and −1.
ADAM_STEP_2 = (M2 / 0.19) / math.sqrt(V2 / 0.001999)


@pytest.mark.parametrize(
    ("rule", "decay", "expected"),
    [
        (SGD(), True, 1 - 0.2 + 0.1),
        (SGD(0.9), True, 1 - 0.2 - 0.08),
        (SGD(0.9, nesterov=True), True, 1 - 0.38 - 0.1 * (-1 + 0.72)),
        (Adam(), True, 0.9 - 0.1 * ADAM_STEP_2),
        (Adam(bias_correction=False), True, 1 - 0.1 * 0.2 / math.sqrt(0.004) - 0.1 * M2 / math.sqrt(V2)),
        (Adam(eps=2.0), True, 0.95 - 0.1 * (M2 / 0.19) / (math.sqrt(V2 / 0.001999) + 2)),
        (AdamW(0.5), True, 0.85 * 0.95 - 0.1 * ADAM_STEP_2),
        (AdamW(0.5), False, 0.9 - 0.1 * ADAM_STEP_2),
    ],
)
def test_two_steps(rule, decay, expected):
    weights, state = np.ones(1), {name: np.zeros(1) for name in rule.state_names}
    for count, value in enumerate((2.0, -1.0), start=1):
        gradient = np.array([value])
        rule.update(weights, gradient, state, lr=0.1, count=count, decay=decay)
        assert gradient[0] == value
    assert weights[0] == pytest.approx(expected, rel=1e-6)


def test_schedules():
    assert [schedules.step_decay(t, 2, 100) for t in (0, 99, 100, 250)] == pytest.approx([2, 2, 1.8, 1.62])
    assert [schedules.piecewise(t, 1, 100) for t in (49, 50, 74, 75)] == pytest.approx([1, 0.1, 0.1, 0.01])
    assert [schedules.cosine(t, 2, 100) for t in (0, 50, 100, 150)] == pytest.approx([2, 1, 0, 0])
    cycle = [schedules.one_cycle(t, 1, 100) for t in (0, 15, 30, 65, 100, 200)]
    assert cycle == pytest.approx([0.04, 0.52, 1, 0.500002, 4e-6, 4e-6])
    assert schedules.one_cycle(0, 1, 1) == 1


def test_the_loss_scale_halves_to_one_and_doubles_after_an_unbroken_run():
    scale, values = LossScale(4.0, growth_interval=2), []
    for finite in (True, False, True, True, False, False, False):
        scale.update(finite)
        values.append(scale.value)
    assert values == [4, 2, 2, 4, 2, 1, 1]


def test_clipping_only_shrinks():
    assert [clip_factor(norm, 2.0) for norm in (0.0, 2.0, 8.0)] == [1, 1, 0.25]

from updates import adam_directions, check_directions, example

from harness.checks import remember
from minitrain.optim import Adam

BETAS = {"beta1": 0.7, "beta2": 0.9}


def test_every_step_is_corrected_for_bias():
    gradients = example()[1]
    suspects = {"there is no bias correction.": adam_directions(gradients, **BETAS, corrected=False)}
    likely = remember("t must be `count`, and the corrected moments must not be stored back into the state.")
    check_directions(Adam(**BETAS), adam_directions(gradients, **BETAS), likely, suspects)


def test_tiny_gradients_meet_eps():
    likely = remember("eps is added after the root, and after the bias correction.")
    check_directions(Adam(), adam_directions(example(1e-8)[1]), likely, scale=1e-8)


def test_without_bias_correction():
    directions = adam_directions(example()[1], **BETAS, corrected=False)
    check_directions(Adam(**BETAS, bias_correction=False), directions, "self.bias_correction was ignored.")

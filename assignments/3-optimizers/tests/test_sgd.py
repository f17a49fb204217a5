from updates import check_directions, example, faded_sums

from harness.checks import remember
from minitrain.optim import SGD


def test_plain():
    check_directions(SGD(), example()[1], remember("without momentum, the step is lr times the gradient."))


def test_momentum():
    velocities = faded_sums(example()[1], 0.8)
    suspects = {"the gradient was scaled by 1 − μ, as in Adam. SGD adds all of it.": 0.2 * velocities}
    check_directions(SGD(0.8), velocities, remember("the rate belongs outside the velocity."), suspects)


def test_nesterov():
    gradients = example()[1]
    velocities = faded_sums(gradients, 0.8)
    suspects = {"self.nesterov was ignored.": velocities}
    likely = remember("Nesterov's step uses the velocity from after this step's gradient was added.")
    check_directions(SGD(0.8, nesterov=True), gradients + 0.8 * velocities, likely, suspects)

import numpy as np

from harness.checks import expect_close, random
from layers import TRAINING, prepared, slopes
from minitrain import nn


def test_two_micro_batches_add_up_to_the_gradient_of_the_whole_loss():
    model = prepared(nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 4)))
    x, labels = random("x").normal(size=(7, 3)), random("labels").integers(4, size=7)
    for part in (slice(0, 5), slice(5, 7)):
        logits, cache = model.forward(x[part], TRAINING)
        model.backward(nn.cross_entropy(logits, labels[part])[1], cache)

    def loss():
        return np.sum(nn.cross_entropy(model.forward(x, TRAINING)[0], labels)[0])

    likely = "a gradient is overwritten, or averaged over a micro-batch."
    for name, parameter in model.named_parameters().items():
        expect_close(f"{name}.grad", parameter.grad, slopes(loss, parameter.data), likely, tolerance=1e-5)

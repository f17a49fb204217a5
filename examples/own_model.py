"""Your own layer and model under ZeRO-3: mpirun -n 4 python examples/own_model.py"""

import numpy as np

from minitrain import Settings, Trainer, data, nn


class Swish(nn.Layer):
    """y = x·σ(βx), with a learned β for each feature."""

    def __init__(self, features):
        self.beta = nn.Parameter((features,), nn.init.constant(1))

    def forward(self, x, context):
        gate = (1 + np.tanh(self.beta.data * x / 2)) / 2
        return x * gate, (x, gate)

    def backward(self, dy, cache):
        x, gate = cache
        dgate = dy * x * gate * (1 - gate)
        self.beta.grad += (dgate * x).sum(axis=0)
        return dy * gate + dgate * self.beta.data


nn.check_gradients(Swish(5), np.linspace(-2, 2, 15).reshape(3, 5))
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), Swish(128), nn.Linear(128, 10))
mnist = data.load("mnist-sample")
Trainer(model, mnist.train, mnist.test, Settings(stage="zero3", lr=5e-3, batch_size=100)).fit()

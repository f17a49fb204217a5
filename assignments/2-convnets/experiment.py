"""Train three networks of 17 convolutions on shrunken digits: plain, with BatchNorm, and with shortcuts too."""

import time

import numpy as np
from threadpoolctl import threadpool_limits

from minitrain import data, nn

BLOCKS, WIDTH, BATCH, STEPS, LR = 8, 8, 32, 150, 0.05


def network(normalize, shortcuts):
    def convolution(inputs=WIDTH):
        layer = nn.Conv2d(inputs, WIDTH, 3, padding=1)
        return nn.Sequential(layer, nn.BatchNorm(WIDTH)) if normalize else layer

    layers = [nn.AvgPool2d(2), convolution(1), nn.ReLU(), nn.MaxPool2d(2)]
    for _ in range(BLOCKS):
        branch = nn.Sequential(convolution(), nn.ReLU(), convolution())
        layers += [nn.Residual(branch) if shortcuts else branch, nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(7 * 7 * WIDTH, 10))


def train(model, digits):
    """(the first convolution's gradient norm in step 1, the mean loss of the last 20 steps)."""
    model.initialize(seed=0)
    parameters, norms, history = list(model.named_parameters().values()), [], []
    for first in range(0, STEPS * BATCH, BATCH):
        x = digits.images[first : first + BATCH].astype(np.float32) / 255
        logits, cache = model.forward(x, nn.Context())
        losses, dlogits = nn.cross_entropy(logits, digits.labels[first : first + BATCH])
        model.backward(dlogits / BATCH, cache)
        norms.append(np.linalg.norm(parameters[0].grad))
        history.append(losses.mean())
        for parameter in parameters:
            parameter.data -= LR * parameter.grad
            parameter.grad.fill(0)
    return norms[0], np.mean(history[-20:])


if __name__ == "__main__":
    threadpool_limits(1)
    digits = data.load("mnist-sample").train
    print("network                 first gradient   last losses   seconds")
    kinds = {"plain": (False, False), "BatchNorm": (True, False), "BatchNorm, shortcuts": (True, True)}
    for name, options in kinds.items():
        start = time.perf_counter()
        norm, loss = train(network(*options), digits)
        print(f"{name:22}{norm:16.1e}{loss:14.3f}{time.perf_counter() - start:10.1f}", flush=True)

"""Train one network with your optimisers, and then with its gradients rounded to float16."""

import numpy as np
from threadpoolctl import threadpool_limits

from minitrain import data, nn
from minitrain.optim import SGD, Adam
from minitrain.optim.loss_scale import LossScale
from minitrain.optim.schedules import cosine

BATCH, STEPS = 50, 200


def train(digits, rule, lr, *, shrink=1.0, half_gradients=False, scale=None):
    """`shrink` multiplies the loss and divides the rate. In exact arithmetic, SGD would not notice."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
    model.initialize(seed=0)
    parameters = list(model.named_parameters().values())
    states = [{name: np.zeros_like(p.data) for name in rule.state_names} for p in parameters]
    history, updates = [], 0
    for first in range(0, STEPS * BATCH, BATCH):
        x = digits.images[first : first + BATCH].astype(np.float32) / 255
        logits, cache = model.forward(x, nn.Context())
        losses, dlogits = nn.cross_entropy(logits, digits.labels[first : first + BATCH])
        history.append(losses.mean())
        factor = scale.value if scale else 1.0
        model.backward(dlogits * (factor * shrink / BATCH), cache)
        gradients = [(rounded(p.grad) if half_gradients else p.grad) / factor for p in parameters]
        finite = all(np.isfinite(gradient).all() for gradient in gradients)
        if finite:
            rate = cosine(updates, lr / shrink, STEPS)
            updates += 1
            for parameter, gradient, state in zip(parameters, gradients, states, strict=True):
                rule.update(parameter.data, gradient, state, lr=rate, count=updates, decay=True)
        if scale:
            scale.update(finite)
        for parameter in parameters:
            parameter.grad.fill(0)
    return f"{np.mean(history[-20:]):11.3f}{STEPS - updates:10}"


def rounded(values):
    with np.errstate(over="ignore"):
        return values.astype(np.float16).astype(np.float32)


if __name__ == "__main__":
    threadpool_limits(1)
    digits = data.load("mnist-sample").train
    tiny = {"shrink": 2.0**-22, "half_gradients": True}
    runs = {
        "SGD, lr 0.05": (SGD(), 0.05, {}),
        "SGD, lr 0.05, momentum 0.9": (SGD(0.9), 0.05, {}),
        "Adam, lr 0.005": (Adam(), 0.005, {}),
        "SGD, tiny float16 gradients": (SGD(), 0.05, tiny),
        "  with a dynamic scale from 2^44": (SGD(), 0.05, tiny | {"scale": LossScale(2.0**44)}),
    }
    print(f"{'':34}last losses   skipped")
    for name, (rule, lr, options) in runs.items():
        print(f"{name:34}{train(digits, rule, lr, **options)}", flush=True)

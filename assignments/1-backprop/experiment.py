"""Train a small network on MNIST with your layers, from three different starting points."""

import numpy as np
from threadpoolctl import threadpool_limits

from minitrain import data, nn

BATCH, LR = 50, 0.1


def train(mnist, deviation):
    start = {"weight_init": nn.init.normal(deviation), "bias_init": nn.init.constant(0)}
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64, **start), nn.ReLU(), nn.Linear(64, 10, **start))
    model.initialize(seed=0)
    history = []
    for first in range(0, len(mnist.train.labels), BATCH):
        x = mnist.train.images[first : first + BATCH].astype(np.float32) / 255
        logits, cache = model.forward(x, nn.Context())
        losses, dlogits = nn.cross_entropy(logits, mnist.train.labels[first : first + BATCH])
        model.backward(dlogits / BATCH, cache)
        for parameter in model.named_parameters().values():
            parameter.data -= LR * parameter.grad
            parameter.grad.fill(0)
        history.append(losses.mean())
    logits, _ = model.forward(mnist.test.images.astype(np.float32) / 255, nn.Context(training=False))
    return history[0], np.mean(history[-20:]), np.mean(logits.argmax(axis=1) == mnist.test.labels)


if __name__ == "__main__":
    threadpool_limits(1)
    mnist = data.load("mnist-sample")
    print("initial deviation   first loss   last losses   test accuracy")
    for deviation in (0.0, 0.05, 1.0):
        first, last, accuracy = train(mnist, deviation)
        print(f"{deviation:17}{first:13.3f}{last:14.3f}{accuracy:16.3f}")

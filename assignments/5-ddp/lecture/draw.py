"""Take one step of DDP on real ranks: how far its gradient is from one process's, and what it sends."""

import numpy as np

from minitrain import Engine, launch, nn
from minitrain.course.lectures import panels, save

SIZES = (1, 2, 3, 4)


def step(comm, examples, rounds=1, mean_of_means=False):
    """(the gradient, the MB that this rank sent)."""
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(examples, 499)), rng.integers(500, size=examples)
    engine = Engine(nn.Linear(499, 500), stage="ddp", comm=comm)  # 250,000 parameters: 1 MB.
    mine, before = np.arange(comm.rank, examples, comm.size), comm.bytes_sent
    for part in np.array_split(mine, rounds):
        logits, cache = engine.forward(x[part])
        count = len(mine) * comm.size if mean_of_means else examples
        engine.backward(nn.cross_entropy(logits, labels[part])[1] / count, cache)
    gradient = engine.gradients()["weight"]
    engine.update(lr=0.01)
    return gradient, (comm.bytes_sent - before) / 1e6


def measure(world):
    errors, sent = {"sum, divided by 7": [], "mean of the ranks' means": []}, []
    want = step(world.split(world.rank), 7)[0]
    for size in SIZES:
        comm = world.split(world.rank // size)
        for values, wrong in zip(errors.values(), (False, True), strict=True):
            values.append(100 * np.linalg.norm(step(comm, 7, 1, wrong)[0] - want) / np.linalg.norm(want))
        sent.append(step(comm, 16)[1])
    return errors, sent, step(world, 128, rounds=8)[1]


errors, sent, in_rounds = launch(measure, 4)[0]
figure, (error, traffic) = panels(
    "Error of the gradient of 7 examples, in %", "MB sent per rank and step, for a model of 1 MB"
)
for name, values in errors.items():
    error.plot(SIZES, values, "o-", label=name)
error.set(xlabel="ranks", xticks=SIZES)
error.legend()
traffic.bar(SIZES, sent, color="C2")
traffic.axhline(2, color="gray", linestyle=":")
traffic.set(xlabel="ranks", xticks=SIZES)
answer = f"""
Measured on 4 ranks, with 250,000 parameters in float32:

  16 examples in 1 round     {sent[-1]:.2f} MB per rank and step
  128 examples in 8 rounds   {in_rounds:.2f} MB per rank and step

Traffic follows the model's size, not the batch's. So a larger batch makes it a smaller part of the step.
"""
save(__file__, figure, answer)

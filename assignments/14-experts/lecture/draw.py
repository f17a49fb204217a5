"""Share a mixture's experts among real ranks, and measure what a rank holds and sends."""

import gc

import numpy as np

from minitrain import Engine, launch, nn
from minitrain.course.lectures import panels, save

SIZES, ACTIVE, TOKENS, WIDTH = (1, 2, 4), 2, 1024, 64


def step(comm, experts):
    """(kB of weights, kB sent), as means over the ranks."""
    gc.collect()
    layers = [
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)) for _ in range(experts)
    ]
    model = nn.Sequential(nn.MixtureOfExperts(WIDTH, layers, active=ACTIVE))
    engine = Engine(model, stage="ddp", comm=comm, ep_size=comm.size)
    x, group = np.random.default_rng(comm.rank).normal(size=(TOKENS, WIDTH)), engine.mesh.experts
    before = group.bytes_sent
    y, cache = engine.forward(x)
    engine.backward(y, cache, mean_over=TOKENS * comm.size)
    own = comm.meter.live["parameters"], group.bytes_sent - before
    return np.mean(comm.all_gather_objects(own), axis=0) / 1e3


def measure(world):
    return [step(world.split(world.rank // size), 8) for size in SIZES], step(world, 32)


few, many = launch(measure, 4)[0]
figure, axes = panels(
    "kB of weights per rank: 8 experts", f"kB sent per rank: {TOKENS:,} tokens of width {WIDTH}"
)
formulas = (
    [8 * 2 * WIDTH * (WIDTH + 1) * 4 / size / 1e3 for size in SIZES],
    [4 * ACTIVE * TOKENS * WIDTH * (size - 1) / size * 4 / 1e3 for size in SIZES],
)
for one, measured, formula in zip(axes, np.transpose(few), formulas, strict=True):
    one.bar(list(map(str, SIZES)), measured, label="measured")
    one.plot(list(map(str, SIZES)), formula, "k_", markersize=40, label="formula")
    one.set_xlabel("expert-parallel ranks X")
axes[0].legend(markerscale=0.4)
weights, sent = many / few[-1]
answer = f"""
Measured on 4 ranks, from 8 experts to 32:

  weights per rank   {weights:.1f} times as many
  traffic per rank   {sent:.1f} times as much

A token still visits two experts. So more experts cost memory, and almost no arithmetic or traffic.
"""
save(__file__, figure, answer)

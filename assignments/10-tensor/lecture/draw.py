"""Split a small GPT over real ranks, and measure what a rank holds and sends."""

import gc

import numpy as np

from minitrain import Engine, launch
from minitrain.course.lectures import panels, save
from minitrain.models import gpt
from minitrain.parallel.vocabulary import split_cross_entropy

SIZES, BLOCKS, WINDOWS, LENGTH = (1, 2, 4), 3, 4, 16


def step(comm, width):
    """(kB of weights on this rank, kB that it sent)."""
    gc.collect()
    model = gpt(16, layers=BLOCKS, heads=4, width=width, context=LENGTH)
    engine = Engine(model, stage="ddp", comm=comm, tp_size=comm.size, split_logits=True)
    tokens, group = np.zeros((WINDOWS, LENGTH), int), engine.mesh.tensor
    before = group.bytes_sent
    logits, cache = engine.forward(tokens)
    engine.backward(split_cross_entropy(logits, tokens)[1], cache)
    return comm.meter.live["parameters"] / 1e3, (group.bytes_sent - before) / 1e3


def measure(world):
    return [step(world.split(world.rank // size), 64) for size in SIZES], step(world, 128)


narrow, wide = launch(measure, 4)[0]
figure, axes = panels(
    f"kB of weights per rank: {BLOCKS} blocks, width 64",
    f"kB sent per rank and step: {WINDOWS * LENGTH} tokens",
)
formulas = (
    [12 * BLOCKS * 64**2 * 4 / size / 1e3 for size in SIZES],
    [(4 * BLOCKS + 2) * 2 * WINDOWS * LENGTH * 64 * (size - 1) / size * 4 / 1e3 for size in SIZES],
)
for one, measured, formula in zip(axes, np.transpose(narrow), formulas, strict=True):
    one.bar(list(map(str, SIZES)), measured, label="measured")
    one.plot(list(map(str, SIZES)), formula, "k_", markersize=40, label="formula")
    one.set_xlabel("tensor-parallel ranks T")
axes[0].legend(markerscale=0.4)
weights, sent = np.divide(wide, narrow[-1])
answer = f"""
Measured on 4 ranks, from width 64 to width 128:

  weights per rank   {weights:.1f} times as many
  traffic per rank   {sent:.1f} times as much

Arithmetic grows as the weights do, nearly with C², and traffic with C. So wide models gain the most from splitting.
"""
save(__file__, figure, answer)

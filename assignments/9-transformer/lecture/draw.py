"""Measure what a GPT's forward pass keeps for backward, as the window grows."""

import numpy as np

from minitrain import nn
from minitrain.course.lectures import panels, save
from minitrain.meter.meter import Meter
from minitrain.models.transformer import gpt

LENGTHS, BLOCKS = (32, 64, 128, 256), 4


def kept(windows, length, recompute=False):
    """(MB of activations, MB of weights)."""
    model, meter = gpt(16, layers=BLOCKS, heads=4, width=32, context=512), Meter()
    model.initialize(0, np.float32)
    for name in [f"block{number}" for number in range(1, BLOCKS + 1)] * recompute:
        model.layers[name] = nn.Recompute(model.layers[name])
    meter.counts_activations = True
    cache = model.forward(np.zeros((windows, length), int), nn.Context())[1]
    meter.track_activations(cache)
    return meter.live["activations"] / 1e6, sum(
        p.data.nbytes for p in model.named_parameters().values()
    ) / 1e6


figure, (axes,) = panels(f"MB kept for backward by a GPT of {BLOCKS} blocks and width 32, for one window")
for name, recompute in ("activations", False), ("activations with recomputation", True):
    axes.plot(LENGTHS, [kept(1, length, recompute)[0] for length in LENGTHS], "o-", label=name)
axes.axhline(kept(1, 1)[1], color="gray", linestyle=":", label="weights")
axes.set(xlabel="tokens in the window", xticks=LENGTHS, ylim=0)
axes.legend()
short, long = kept(8, 32)[0], kept(1, 256)[0]
answer = f"""
Measured in float32, for 256 tokens either way:

  8 windows of 32 tokens   {short:3.1f} MB
  1 window of 256 tokens   {long:3.1f} MB

Everything else is the same in both. Only attention's weights, L numbers per token and head, are 8 times as many.
"""
save(__file__, figure, answer)

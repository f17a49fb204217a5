"""Train one small GPT on T = 1, 2, 4, … ranks in turn: mpirun -n 4 python experiment.py"""

import argparse

import numpy as np

from minitrain.comm import Communicator
from minitrain.engine.engine import Engine
from minitrain.models import gpt
from minitrain.optim import Adam
from minitrain.parallel.vocabulary import split_cross_entropy

parser = argparse.ArgumentParser(description=__doc__)
for name, default in {"steps": 20, "batch": 4, "context": 16, "width": 32, "vocabulary": 1000}.items():
    parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
parser.add_argument("--slices", type=int, choices=(4, 8), help="default: one for each rank")
parser.add_argument("--gather-logits", action="store_true", help="compute the loss on whole logits")
options = parser.parse_args()


def train(comm):
    """The text counts upwards from a random token below 50, so the loss falls quickly."""
    model = gpt(options.vocabulary, layers=2, heads=8, width=options.width, context=options.context)
    split = {"tp_size": comm.size, "slices": options.slices, "split_logits": not options.gather_logits}
    engine, rng = Engine(model, Adam(), stage="ddp", comm=comm, **split), np.random.default_rng(0)
    for _ in range(options.steps):
        tokens = (
            rng.integers(50, size=(options.batch, 1)) + np.arange(options.context + 1)
        ) % options.vocabulary
        logits, cache = engine.forward(tokens[:, :-1])
        losses, dlogits = split_cross_entropy(logits, tokens[:, 1:])
        engine.backward(dlogits, cache, mean_over=options.batch)
        engine.update(lr=0.01)
    parameters, sent = (
        engine.placement["stages"][0]["parameters"],
        engine.mesh.tensor.bytes_sent // options.steps,
    )
    figures = f"{parameters:17,} {sent:17,} {losses.mean():10.6f}"
    return f"{comm.size:2} {options.slices or comm.size:2} {figures}  {engine.weights_sha256()[:12]}"


world = Communicator()
if world.rank == 0:
    print(" T  S parameters per rank bytes sent per step  last loss  hash")
for size in (size for size in (1, 2, 4) if size <= world.size):
    group = world.split(int(world.rank < size))
    if world.rank < size:
        row = train(group)
        if world.rank == 0:
            print(row, flush=True)

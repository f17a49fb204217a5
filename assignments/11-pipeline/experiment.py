"""One step of a small GPT under each schedule, on paper and in fact: mpirun -n 4 python experiment.py"""

import argparse
import tracemalloc

import numpy as np
from bubble import drawing, end_times

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.engine.engine import Engine
from minitrain.models import gpt
from minitrain.optim import Adam
from minitrain.parallel.schedules import SCHEDULES

WINDOWS, CONTEXT, WIDTH = 4, 32, 32  # Of a micro-batch.

parser = argparse.ArgumentParser(description=__doc__)
for name, default in {"micro-batches": 8, "layers": 8, "vocabulary": 64}.items():
    parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
options = parser.parse_args()


def on_paper(name, ranks):
    """With equal stages, and a second each for forward, for dx and for dW."""
    schedule = SCHEDULES[name](ranks, options.micro_batches)
    seconds = {"F": [1] * ranks, "B": [1 if name == "zb-h1" else 2] * ranks, "W": [1] * ranks}
    idle = 1 - 3 * options.micro_batches / max(end_times(schedule, seconds).values())
    return f"{name}: idle {idle:.0%} of the step, on paper\n{drawing(schedule, seconds)}"


def in_fact(name, comm):
    """(this rank's row of the table, the weights' hash)."""
    model = gpt(options.vocabulary, layers=options.layers, width=WIDTH, context=CONTEXT)
    engine = Engine(model, Adam(), stage="ddp", comm=comm, exact=True, pp_size=comm.size, pipeline=name)
    shape = options.micro_batches, WINDOWS, CONTEXT + 1
    text = np.random.default_rng(0).integers(options.vocabulary, size=shape)
    before = engine.mesh.pipeline.bytes_sent
    tracemalloc.start()
    engine.accumulate([(tokens[:, :-1], tokens[:, 1:]) for tokens in text], nn.token_cross_entropy)
    peak, sent = tracemalloc.get_traced_memory()[1], engine.mesh.pipeline.bytes_sent - before
    tracemalloc.stop()
    engine.update(lr=0.01)
    layers = engine.placement["stages"][comm.rank]["layers"]
    row = (
        f"{comm.rank:4} {engine.most_in_flight:5g} {peak / 1e6:8.1f} {sent:11,}  {layers[0]} to {layers[-1]}"
    )
    return row, engine.weights_sha256()[:12]


world = Communicator()
for name in "gpipe", "1f1b", "zb-h1":
    row, digest = in_fact(name, world)
    rows = world.all_gather_objects(row)
    if world.rank == 0:
        heading = "rank  held  peak MB  bytes sent  layers"
        print(on_paper(name, world.size), heading, *rows, f"hash {digest}\n", sep="\n", flush=True)
alone = world.split(world.rank)
if world.rank == 0:
    print(f"one process: hash {in_fact('1f1b', alone)[1]}")

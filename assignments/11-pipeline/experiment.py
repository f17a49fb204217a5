"""One step of a small GPT under each schedule, on paper and in fact: mpirun -n 4 python experiment.py"""

import argparse
import tracemalloc

import numpy as np
from bubble import drawing, end_times, passes

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.engine.engine import Engine
from minitrain.models import gpt
from minitrain.optim import Adam
from minitrain.parallel.schedules import BACKWARD, FORWARD, SCHEDULES

WINDOWS, CONTEXT, WIDTH = 4, 32, 32  # Of a micro-batch.

parser = argparse.ArgumentParser(description=__doc__)
for name, default in {"micro-batches": 8, "layers": 8, "vocabulary": 64}.items():
    parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
options = parser.parse_args()


def on_paper(name, stages):
    """With equal stages, and a backward pass twice as long as a forward pass."""
    orders = [passes(SCHEDULES[name], stage, stages, options.micro_batches) for stage in range(stages)]
    seconds = {FORWARD: [1] * stages, BACKWARD: [2] * stages}
    ends = end_times(orders, seconds)
    idle = 1 - 3 * options.micro_batches / max(ends.values())
    return f"{name}: idle {idle:.0%} of the step, on paper\n{drawing(ends, seconds)}"


def in_fact(name, comm):
    """(this rank's row of the table, the weights' hash)."""
    model = gpt(options.vocabulary, layers=options.layers, width=WIDTH, context=CONTEXT)
    engine = Engine(model, Adam(), stage="ddp", comm=comm, exact=True, pp_size=comm.size, pipeline=name)
    text = np.random.default_rng(0).integers(
        options.vocabulary, size=(options.micro_batches, WINDOWS, CONTEXT + 1)
    )
    before = engine.mesh.pipeline.bytes_sent
    tracemalloc.start()
    for number, tokens in enumerate(text, 1):
        logits, cache = engine.forward(tokens[:, :-1])
        dlogits = None if logits is None else nn.token_cross_entropy(logits, tokens[:, 1:])[1]
        engine.backward(dlogits, cache, mean_over=WINDOWS * len(text), last=number == len(text))
    peak, sent = tracemalloc.get_traced_memory()[1], engine.mesh.pipeline.bytes_sent - before
    tracemalloc.stop()
    engine.update(lr=0.01)
    layers = engine.placement["stages"][comm.rank]["layers"]
    row = f"{comm.rank:5} {engine.most_in_flight:5} {peak / 1e6:8.1f} {sent:11,}  {layers[0]} to {layers[-1]}"
    return row, engine.weights_sha256()[:12]


world = Communicator()
for name in "gpipe", "1f1b":
    row, digest = in_fact(name, world)
    rows = world.all_gather_objects(row)
    if world.rank == 0:
        heading = "stage  held  peak MB  bytes sent  layers"
        print(on_paper(name, world.size), heading, *rows, f"hash {digest}\n", sep="\n", flush=True)
alone = world.split(world.rank)
if world.rank == 0:
    print(f"one process: hash {in_fact('1f1b', alone)[1]}")

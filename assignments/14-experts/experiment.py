"""Train a small Llama with 8 experts, kept whole and shared out: mpirun -n 4 python experiment.py"""

import argparse

import numpy as np

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.engine.engine import Engine
from minitrain.models.llama import llama
from minitrain.nn.experts import mixtures_in
from minitrain.optim import Adam

VOCABULARY, EXPERTS, WIDTH, FFN_WIDTH, CONTEXT = 64, 8, 32, 64, 32

parser = argparse.ArgumentParser(description=__doc__)
for name, default in {"steps": 60, "windows": 4, "balance": 0.1}.items():
    parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
options = parser.parse_args()


def text(step, rank):
    """Each window counts upwards from a random token."""
    first = np.random.default_rng([step, rank]).integers(VOCABULARY, size=(options.windows, 1))
    return (first + np.arange(CONTEXT + 1)) % VOCABULARY


def train(comm, ep_size):
    model = llama(VOCABULARY, layers=1, width=WIDTH, ffn_width=FFN_WIDTH, experts=EXPERTS, active_experts=2)
    mixtures_in(model)[0].balance = options.balance
    engine = Engine(model, Adam(), stage="ddp", comm=comm, exact=True, ep_size=ep_size)
    before = engine.mesh.experts.bytes_sent
    for step in range(options.steps):
        tokens = text(step, comm.rank)
        result = engine.accumulate([(tokens[:, :-1], tokens[:, 1:])], nn.token_cross_entropy)
        engine.update(lr=0.01)
    sent = np.mean(comm.all_gather_objects(engine.mesh.experts.bytes_sent - before)) / options.steps
    return f"{ep_size} {sent:22,.0f}  {engine.weights_sha256()[:12]}", result


world = Communicator()
rows, results = zip(*(train(world, size) for size in (1, world.size)), strict=True)
if world.rank == 0:
    (load,) = map(np.array, results[0]["expert_load"].values())
    by_rank = load.reshape(world.size, -1).sum(axis=1)
    print("X  all-to-all bytes/step  hash", *rows, sep="\n")
    loss, term = results[0]["loss"], results[0]["balance"]
    print(f"In the last step the cross-entropy was {loss - term:.3f}, and the balance term {term:.3f}.")
    print(f"The experts' load was {load.tolist()}.")
    print(f"At X = {world.size}, the busiest rank had {by_rank.max() / by_rank.mean():.2f} times the mean.")

"""Train your ShardedMLP on the sample of MNIST, and measure it: mpirun -n 4 python experiment.py"""

import argparse
import tracemalloc
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
from zero3_mlp import ShardedMLP, accuracy, train

from minitrain.comm import Communicator
from minitrain.machine import prepare_process

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--hidden", default="256,256,256,256", help="the hidden layers' widths")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=120)
parser.add_argument("--micro-batch-size", type=int, default=120)
parser.add_argument("--lr", type=float, default=0.002)
flags = parser.parse_args()
widths = [784, *map(int, flags.hidden.split(",")), 10]


def read(part):
    with h5py.File(Path(__file__).parent / "minitrain/data/images/mnist-sample.h5") as file:
        images, labels = file[f"x_{part}"][:], file[f"y_{part}"][:]
    order = np.random.default_rng(0).permutation(len(labels))
    return images[order].reshape(-1, 784) / np.float32(255), labels[order].astype(int)


def draw_layers():
    rng = np.random.default_rng(0)
    for inputs, outputs in pairwise(widths):
        yield (
            rng.standard_normal((inputs, outputs), np.float32) * (2 / inputs) ** 0.5,
            np.zeros(outputs, np.float32),
        )


prepare_process()
comm = Communicator()
training, test = read("train"), read("test")
tracemalloc.start()
model = ShardedMLP(comm, draw_layers())
comm.traffic.clear()
losses = train(model, comm, *training, flags.batch_size, flags.micro_batch_size, flags.steps, flags.lr)
held, peak = tracemalloc.get_traced_memory()
tracemalloc.stop()
sent = comm.bytes_sent / flags.steps
share = accuracy(model, comm, *test, flags.micro_batch_size)
if comm.rank == 0:
    print(f"ranks            {comm.size}")
    print(f"parameters       {sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths)):,}")
    print(f"first loss       {losses[0]:.7f}")
    print(f"last loss        {losses[-1]:.7f}")
    print(f"test accuracy    {share:.4f}")
    print(f"held at rest     {held / 1e6:.2f} MB")
    print(f"peak             {peak / 1e6:.2f} MB")
    print(f"sent per step    {sent / 1e6:.2f} MB")

"""Measure attention's memory with and without tiles, and a ring's traffic on real ranks."""

import tracemalloc

import numpy as np

from minitrain import launch
from minitrain.course.lectures import panels, save
from minitrain.nn.kernels.tiles import Masks
from minitrain.nn.tiled_attention import NoRing
from minitrain.parallel.context import Ring, zigzag

LENGTHS, DEPTH, WINDOW, BLOCK = (256, 512, 1024, 2048), 32, 256, 128


def causal(length):
    return Masks(range(1), 1, length, np.arange(1), None, 0.0, ())


def plain(q, length):
    p = q @ q.swapaxes(2, 3)
    np.copyto(p, -np.inf, where=~np.tri(length, dtype=bool))
    np.exp(p, out=p)
    return p @ q / p.sum(axis=-1, keepdims=True)


def tiled(q, length):
    return NoRing(np.arange(length), np.arange(length)).forward(q, q, q, causal(length))


def peak(attend, length):
    tracemalloc.start()
    attend(np.zeros((1, 1, length, DEPTH), np.float32), length)
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return megabytes


def round_the_ring(comm):
    q, window = np.zeros((1, 1, BLOCK, DEPTH), np.float32), BLOCK * comm.size
    ring = Ring(comm, comm.size, window)
    ring.forward(q, q, q, causal(window))
    return 3 * q.nbytes, (ring.places[ring.own] + 1).sum(), comm.bytes_sent


def measure(world):
    return [round_the_ring(world.split(world.rank // size)) for size in (2, 4)]


two, four = launch(measure, 4)[0]
figure, (memory, work) = panels("MB for one head of depth 32", "share of the work on each of 4 ranks")
for attend in plain, tiled:
    memory.plot(LENGTHS, [peak(attend, length) for length in LENGTHS], "o-", label=attend.__name__)
memory.set_xlabel("tokens L")
blocks = {"consecutive": np.arange(WINDOW).reshape(4, -1), "zigzag": zigzag(WINDOW, 4)}
for offset, (name, places) in zip((-0.2, 0.2), blocks.items(), strict=True):
    work.bar(np.arange(4) + offset, (places + 1).sum(axis=1) / (places + 1).sum(), 0.4, label=name)
work.set(xlabel="rank", xticks=range(4))
memory.legend()
work.legend()
answer = f"""
Measured from 2 ranks to 4, with twice the window:

  queries, keys and values per rank   {four[0] / two[0]:.1f} times as many
  pairs of tokens per rank            {four[1] / two[1]:.1f} times as many
  bytes sent per rank in forward      {four[2] / two[2]:.1f} times as many

More ranks make a longer window fit, but the pass takes longer: a rank's queries must still meet every block.
"""
save(__file__, figure, answer)

"""One attention layer, forward and backward, on rings of 1, 2 and 4 ranks: mpirun -n 4 python experiment.py"""

import argparse
import hashlib
import tracemalloc

import numpy as np

from minitrain.comm import Communicator
from minitrain.nn.kernels.tiles import Masks
from minitrain.parallel.context import Ring

HEADS, DEPTH, BLOCKS = 4, 32, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--window", type=int, default=2048, help="a multiple of 8; default: 2048")
parser.add_argument("--kv-heads", type=int, default=HEADS, choices=(1, 2, 4))
parser.add_argument("--no-zigzag", action="store_true", help="make each block of consecutive tokens")
options = parser.parse_args()


def row(comm):
    ring = Ring(comm, BLOCKS, options.window)
    if options.no_zigzag:
        ring.places = np.arange(options.window).reshape(BLOCKS, -1)
    places, rng = ring.places[ring.own].reshape(-1), np.random.default_rng(0)
    q, dy, k, v = (
        rng.standard_normal((1, heads, options.window, DEPTH), np.float32).take(places, axis=2)
        for heads in (HEADS, HEADS, options.kv_heads, options.kv_heads)
    )
    masks = Masks(range(HEADS), options.kv_heads, options.window, np.arange(1), None, 0.0, ())

    tracemalloc.start()
    y, log_sum_exp = ring.forward(q, k, v, masks)
    forward = comm.bytes_sent
    gradients = ring.backward(dy, q, k, v, y, log_sum_exp, masks)
    peak, backward = tracemalloc.get_traced_memory()[1], comm.bytes_sent - forward
    tracemalloc.stop()

    whole = comm.all_gather(np.concatenate([y, *gradients], axis=1)[0].swapaxes(0, 1).copy())
    seen = comm.all_gather_objects(int((places + 1).sum()))  # The query at place i sees i + 1 keys.
    busiest, digest = max(seen) / np.mean(seen), hashlib.sha256(whole.tobytes()).hexdigest()[:12]
    return f"{comm.size:5} {peak / 1e6:8.1f} {forward:14,} {backward:15,} {busiest:13.2f}  {digest}"


world = Communicator()
rows = [row(world.split(world.rank // size)) for size in (1, 2, 4) if world.size % size == 0]
if world.rank == 0:
    print(f"Plain attention would keep {HEADS * options.window**2 * 4 / 1e6:.1f} MB of probabilities.")
    print("ranks  peak MB  sent, forward  sent, backward  busiest/mean  hash", *rows, sep="\n")

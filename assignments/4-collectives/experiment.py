"""Time your all-reduce, count its bytes, and look at its last bits: mpirun -n 4 python experiment.py"""

import time

import numpy as np

from minitrain.comm import Communicator

REPEATS = 10

if __name__ == "__main__":
    comm = Communicator("ring")
    lines = [f"{comm.size} ranks", "     bytes   sent / bytes   milliseconds"]
    for length in (12, 1_200, 120_000, 1_200_000):
        x, before, seconds = np.ones(length, np.float32), comm.bytes_sent, []
        for _ in range(REPEATS):
            start = time.perf_counter()
            comm.all_reduce(x)
            seconds.append(time.perf_counter() - start)
        share = (comm.bytes_sent - before) / REPEATS / x.nbytes
        lines.append(f"{x.nbytes:10,}{share:15.3f}{1000 * min(seconds):15.3f}")

    rows = np.random.default_rng(0).normal(size=(comm.size, 12_000)).astype(np.float32)
    differing = comm.all_reduce(rows[comm.rank]) != sum(rows)
    lines.append(
        f"{differing.mean():.0%} of the sums differ from adding the ranks' values in the order 0, 1, 2, ..."
    )
    if comm.rank == 0:
        print("\n".join(lines))

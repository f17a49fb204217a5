import numpy as np
from hosts import check_parallel

from harness.checks import on_ranks, random


@on_ranks(2, 3)
def test_two_micro_batches(comm):
    for each, dtype in (1, np.float64), (3, np.float32):
        check_parallel(
            comm, *random("loads", each).integers(1, 7, (2, comm.size, each * comm.size)), dtype=dtype
        )

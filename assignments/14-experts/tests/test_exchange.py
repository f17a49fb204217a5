import numpy as np
from pieces import check_exchange

from harness.checks import on_ranks, random


@on_ranks(2, 3)
def test_unequal_pieces(comm):
    for turn, dtype in enumerate([np.float32, np.float64, np.int64]):
        check_exchange(
            comm, random("lengths", turn).permutation(comm.size**2).reshape(comm.size, -1), dtype=dtype
        )


@on_ranks(3)
def test_pieces_of_megabytes(comm):
    check_exchange(comm, random("long").integers(70_000, 100_000, (3, 3)))

import numpy as np
from wire import LENGTHS, check_reduce_scatter

from harness.checks import on_ranks


@on_ranks(1, 2, 3, 4, collectives="ring")
def test_each_rank_ends_with_its_piece_combined(comm):
    for length in LENGTHS:
        check_reduce_scatter(comm, length)
    check_reduce_scatter(comm, 24, np.maximum, np.int32)
    check_reduce_scatter(comm, 13, in_place=True)

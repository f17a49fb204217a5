import numpy as np
from plain import Case
from rings import check_ring

from harness.checks import on_ranks, remember


@on_ranks(3, 2)
def test_one_block_on_each_rank(comm):
    rule = remember("the keys and values must go round the ring again, in the same turns as in forward.")
    check_ring(comm, comm.size, Case(36), "backward", rule)


@on_ranks(1, 2, 3)
def test_several_blocks_on_each_rank(comm):
    rule = remember("each visitor moves on by one block, which is not always to another rank.")
    check_ring(comm, 6, Case(36), "backward", rule)
    check_ring(comm, 6, Case(36, heads=4, kv_heads=2, dropout=0.2, dtype=np.float32), "backward", rule)

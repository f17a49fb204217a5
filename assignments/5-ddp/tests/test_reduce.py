from harness.checks import on_ranks
from minitrain.parallel.ddp import DDP
from stages import Bench, check_steps, check_values


@on_ranks(2, 3, 4)
def test_one_micro_batch_per_rank(comm):
    check_steps(Bench(comm, DDP), busy=[comm.size])


@on_ranks(2, 3, 4)
def test_three_rounds_with_idle_ranks_in_the_last(comm):
    check_values(comm, DDP, busy=[comm.size, comm.size, 1])

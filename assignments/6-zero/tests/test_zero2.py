from harness.checks import on_ranks
from minitrain.parallel.zero2 import Zero2
from stages import Bench, check_fields, check_steps, check_values


@on_ranks(2, 3, 4)
def test_one_micro_batch_per_rank(comm):
    bench = Bench(comm, Zero2)
    check_fields(bench)
    check_steps(bench, busy=[comm.size])


@on_ranks(2, 3, 4)
def test_three_rounds_with_idle_ranks_in_the_last(comm):
    check_values(comm, Zero2, busy=[comm.size, comm.size, 1])

from harness.checks import on_ranks, remember
from minitrain.parallel.ddp import DDP
from stages import check_traffic, check_values
from training import check_same_bits_as_one_rank


@on_ranks(2, 3, 4)
def test_an_exact_run_has_the_right_values_and_the_bits_of_one_rank(comm):
    check_values(comm, DDP, busy=[comm.size, comm.size, 1], exact=True)
    check_same_bits_as_one_rank(comm, "ddp")
    likely = remember("each round needs one reduce-scatter, and each step one all-gather.")
    check_traffic(comm, DDP, rounds=2, passes=3, likely=likely, exact=True)

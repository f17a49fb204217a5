from chain import check_step

from harness.checks import on_ranks


@on_ranks(2, 3, 4)
def test_every_unit_ends_with_the_sum_over_rounds_and_ranks(comm):
    check_step(comm, busy=[comm.size])
    check_step(comm, busy=[comm.size, comm.size, 1])

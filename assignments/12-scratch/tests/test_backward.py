from bench import in_both_precisions
from gradient_checks import check_gradient

from harness.checks import on_ranks


@on_ranks(1, 2, 3)
def test_one_round_with_unequal_shares(comm):
    in_both_precisions(lambda dtype: check_gradient(comm, [[4, 2, 3][: comm.size]], dtype=dtype))


@on_ranks(3)
def test_two_rounds_with_idle_ranks_in_the_second(comm):
    in_both_precisions(lambda dtype: check_gradient(comm, [[2, 2, 2], [0, 1, 0]], dtype=dtype))

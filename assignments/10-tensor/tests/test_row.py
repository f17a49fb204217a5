import numpy as np
from linear_checks import check_row, linear_case
from splits import in_both_precisions, plain

from harness.checks import expect_close, on_ranks
from minitrain.parallel.tensor import RowParallelLinear


@on_ranks(2, 3)
def test_one_slice_per_rank(comm):
    in_both_precisions(check_row, comm, comm.size)


@on_ranks(2, 1)
def test_several_slices_per_rank(comm):
    in_both_precisions(check_row, comm, 4)


@on_ranks(3)
def test_whole_inputs(comm):
    in_both_precisions(check_row, comm, 3, gather=True)


def test_a_layer_that_was_never_split_is_a_plain_linear():
    weights, x, dy, wanted = linear_case(3, 4, (2,), True, np.float64)
    y, dx, _ = plain(RowParallelLinear(3, 4), weights, x, dy)
    expect_close("y", y, wanted[0])
    expect_close("dx", dx, wanted[1])

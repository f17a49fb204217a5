from bench import in_both_precisions
from loop_checks import check_training

from harness.checks import on_ranks


@on_ranks(1, 2, 3)
def test_batches_that_divide_evenly(comm):
    check_training(comm, count=24, batch_size=12, micro_batch_size=2, steps=3)


@on_ranks(2, 3)
def test_batches_of_13_13_and_1(comm):
    in_both_precisions(lambda dtype: check_training(comm, 27, 13, micro_batch_size=2, steps=4, dtype=dtype))

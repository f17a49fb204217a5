import numpy as np

from harness.checks import expect_close, on_ranks, random, remember
from minitrain.parallel.gradient_norm import sum_of_squares
from minitrain.parallel.zero1 import Zero1
from stages import check_traffic, check_values
from training import check_same_bits_as_one_rank


@on_ranks(2, 3, 4)
def test_an_exact_zero1_has_the_right_values_and_the_bits_of_one_rank(comm):
    check_values(comm, Zero1, busy=[comm.size, comm.size, 1], exact=True)
    check_same_bits_as_one_rank(comm, "zero1")
    likely = remember("each round needs one reduce-scatter, and each step one all-gather.")
    check_traffic(comm, Zero1, rounds=2, passes=3, likely=likely, exact=True)


@on_ranks(2, 3, 4)
def test_the_sum_of_squares_does_not_depend_on_the_cuts(comm):
    alone = comm.split(comm.rank)
    for trial in range(12):
        values = random("values", trial).normal(size=500) * 10.0 ** (3 * trial - 18)
        mine = np.array_split(np.array_split(values, comm.size)[comm.rank], 3)
        whole, cut = sum_of_squares([values].__iter__, alone), sum_of_squares(mine.__iter__, comm)
        expect_close(
            "sum_of_squares", whole, values @ values, remember("the scale must follow the largest magnitude.")
        )
        likely = remember("a floating-point sum depends on its grouping, even in float64.")
        expect_close("sum_of_squares of the same values, cut up,", cut, whole, likely, tolerance=0)


@on_ranks(2)
def test_a_long_gradient_and_one_of_zeros(comm):
    mine = [random("long").uniform(0.9, 1, size=300_000)]
    likely = "the integers overflowed, or are too coarse: a real gradient has millions of values."
    expect_close(
        "sum_of_squares of 600,000 values", sum_of_squares(mine.__iter__, comm), 2 * mine[0] @ mine[0], likely
    )
    with np.errstate(all="ignore"):
        got = sum_of_squares([np.zeros(5)].__iter__, comm)
    expect_close("sum_of_squares of zeros", got, 0, "the values were divided by their largest magnitude, 0.")

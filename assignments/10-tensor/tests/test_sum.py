import numpy as np
from splits import NOT_SUMMED, draw, expect_sent, in_both_precisions, measured, same

from harness.checks import expect, on_ranks, remember
from minitrain.parallel.tree_sum import tree_sum


def check_sum(comm, each, shape, *, dtype):
    terms = draw("terms", (comm.size, each, *shape), dtype)
    mine = [term.copy() for term in terms[comm.rank]]
    got, sent, calls = measured(comm, tree_sum, mine, comm)
    suspects = {
        NOT_SUMMED: terms[comm.rank].sum(axis=0),
        "only a rank's first term counts.": terms[:, 0].sum(axis=0),
    }
    same(
        f"The sum of {each} term(s) per rank",
        got,
        terms.sum(axis=(0, 1)),
        remember("every term counts once."),
        suspects,
    )
    expect(np.array_equal(mine, terms[comm.rank]), "tree_sum changed its terms.", "+= on the first of them.")
    if each == 1 or comm.size != 3:
        expect_sent(comm, "tree_sum", sent, calls, 2, terms[0, 0])


@on_ranks(1, 2, 3)
def test_every_rank_gets_the_sum_for_the_price_of_an_all_reduce(comm):
    for each in 1, 2, 3:
        for shape in (12, 10), (7, 1, 11), (1,):
            in_both_precisions(check_sum, comm, each, shape)

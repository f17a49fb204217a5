import numpy as np
from plain import Case, small_tiles
from rings import check_ring

from harness.checks import expect_close, on_ranks, remember
from minitrain.nn.tiled_attention import RunningGradient


def test_a_query_that_sees_nothing_in_its_first_tile():
    likely = "−∞ − (−∞) is NaN. A query may see none of a tile's keys, even in its first tile."
    with small_tiles():
        for dtype in np.float64, np.float32:
            Case(41, documents=True, dtype=dtype).check_forward(likely)
            Case(41, documents=True, dtype=dtype).check_backward(likely)
        Case().check_forward(likely, [np.arange(10, 19), np.arange(10)])


def test_scores_far_below_zero():
    likely = "the running maximum starts at 0, or a finite number such as −10⁴ stands for −∞."
    with small_tiles():
        Case(shift=-1e5).check_forward(likely)
        Case(shift=-1e5).check_backward(likely)


def test_one_token():
    Case(1).check_forward("an axis of length 1 was squeezed away.")


def test_gradients_are_added_to_what_is_there():
    case = Case()
    dk, dv = np.ones_like(case.k), np.ones_like(case.v)
    tiles = case.masks.tiles(case.places, case.places)
    RunningGradient(case.dy, case.q, case.y, case.log_sum_exp).add(case.k, case.v, dk, dv, tiles)
    expect_close(
        "What was added to dk and dv", [dk - 1, dv - 1], [case.dk, case.dv], "they were overwritten."
    )


@on_ranks(1, 4)
def test_documents_across_ranks_and_the_smallest_blocks(comm):
    rule = remember("a turn may have no tiles at all, K may be 1, and a block may have only two tokens.")
    for length in 2 * comm.size, 48:
        for direction in "forward", "backward":
            check_ring(comm, comm.size, Case(length, documents=True, dropout=0.1), direction, rule)

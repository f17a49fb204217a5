from engines import check_same
from timeline import exposed, predict

from harness.checks import expect, expect_close, on_ranks, remember
from minitrain import nn


def tied():
    shared = nn.Linear(5, 5)
    return nn.Sequential(shared, nn.Linear(5, 5), nn.Residual(nn.Sequential(shared, nn.Linear(5, 5))))


def draw(rng):
    return rng.normal(size=(2, 5))


@on_ranks(2)
def test_tied_weights_and_a_single_unit(comm):
    check_same(comm, lambda: nn.Linear(5, 3), draw, stage="zero3")
    for stage in ("zero1", "zero3"):
        try:
            check_same(comm, tied, draw, stage=stage)
        except (RuntimeError, IndexError) as error:
            likely = remember(
                "in both passes a stage gathers before the one inside it, so backward is not forward reversed."
            )
            expect(False, f"With tied weights, a gather failed: {error!r}", likely)


def test_empty_timelines_and_spans_of_no_length():
    expect_close("exposed([], [])", exposed([], []), 0)
    expect_close("exposed with empty spans", exposed([(-3, 1), (2, 2)], [(0, 0), (1, 5)]), 4)
    expect_close("predict with no units", predict([], [], 2), 0)
    expect_close("predict with free reductions", predict([1, 2, 3], [0, 0, 0], 0), 6)

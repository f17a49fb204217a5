import numpy as np
from timeline import exposed, predict

from harness.checks import expect_close, random, remember


def test_exposed_time():
    for collectives, computing, want, likely in [
        (
            [(2, 5)],
            [(0, 4)],
            1,
            remember("only the part of a collective that no computing covers is exposed."),
        ),
        (
            [(0, 10)],
            [(6, 7), (1, 3)],
            7,
            remember("several spans may cover parts of one collective, in any order."),
        ),
        ([(0, 1), (5, 6)], [(1, 2)], 2, remember("time in which nothing runs is not exposed communication.")),
        ([(0, 4), (1, 2), (3, 6)], [], 6, remember("where collectives overlap, the time counts once.")),
        (
            [(0, 9)],
            [(1, 5), (2, 3), (4, 6)],
            4,
            remember("where computing spans overlap, they hide the time once."),
        ),
    ]:
        expect_close(f"exposed({collectives}, {computing})", exposed(collectives, computing), want, likely)


def test_exposed_time_of_random_spans():
    spans = np.cumsum(random("spans").integers((0, 1), (200, 20), (2, 12, 2)), axis=2)
    ticks = np.arange(220)[:, None, None]
    sending, working = ((spans[..., 0] <= ticks) & (ticks < spans[..., 1])).any(axis=2).T
    got = exposed(*([(start / 8, end / 8) for start, end in kind] for kind in spans.tolist()))
    expect_close(
        "The exposed time", got, np.sum(sending & ~working) / 8, remember("times need not be whole numbers.")
    )


def test_predictions():
    for arguments, want, likely in [
        (([2, 2, 2], [1, 1, 1], 2), 7, remember("the last reduction has nothing to hide behind.")),
        (
            ([2, 2, 2], [3, 3, 3], 2),
            11,
            remember("a reduction cannot start before the one before it has ended."),
        ),
        (
            ([1, 5, 1], [2, 3, 1], 2),
            10,
            remember("a reduction cannot start before its own backward has ended."),
        ),
        (([2, 2, 2], [3, 3, 3], 0), 15, remember("with none in flight, nothing overlaps.")),
        (
            ([1, 1, 1, 5], [4, 1, 1, 1], 2),
            11,
            remember("with a third in flight, backward waits for the oldest, and only that."),
        ),
        (([1, 1, 1, 5], [4, 1, 1, 1], 1), 12, remember("the limit is `most_in_flight`.")),
        (
            ([1, 1, 1, 1, 9], [3, 3, 3, 3, 1], 2),
            17,
            remember("backward may have to wait again after each unit."),
        ),
        (([0.5, 0.25, 1, 5], [4, 1, 1, 1], 3), 7.75, remember("below the limit, backward never waits.")),
    ]:
        expect_close(f"predict{arguments}", predict(*arguments), want, likely)

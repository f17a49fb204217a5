from orders import placements, shuffled
from relay import Bench

from harness.checks import expect, on_ranks, remember


@on_ranks(4)
def test_fewer_micro_batches_than_ranks_and_stages_anywhere(comm):
    for homes in [0, 1, 2, 3], [2, 0, 0, 3, 1, 2, 0]:
        for kinds in "FB", "FBW":
            for count in 1, 2, 12:
                schedule = shuffled(homes, count, kinds)
                Bench(comm, schedule).step(schedule, [2] * count)


@on_ranks(3)
def test_a_micro_batch_that_is_none(comm):
    for homes in placements(comm.size):
        schedule = shuffled(homes, 4, "FBW")
        Bench(comm, schedule).step(schedule, [3, 0, 2, 0])


@on_ranks(3)
def test_notes_travel(comm):
    """The Engine's dropout counts its draws in them."""
    for homes in placements(comm.size):
        bench = Bench(comm, schedule := shuffled(homes, 3, "FB"))
        bench.step(schedule, [3] * 3)
        rule = remember("each micro-batch has its own Context, and a message's note arrives as it was given.")
        expect(
            all(stage == count for stage, count in bench.draws),
            "A stage got the wrong counts of draws.",
            rule,
        )

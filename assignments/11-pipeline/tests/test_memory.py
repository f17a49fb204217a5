from orders import placements, shuffled
from relay import Bench

from harness.checks import expect, on_ranks, remember
from minitrain.parallel.schedules import most_held


def check_freed(bench, spared=3):
    """A few may still be in the loop's variables."""
    finished = [each[1:] for each in bench.passes if each.kind == ("W" if bench.is_split else "B")]
    kept = {
        (k, s): name
        for k, s, name, reference in bench.alive
        if (k, s) in finished and reference() is not None
    }
    names = ", ".join(f"the {name} of micro-batch {k} in stage {s}" for (k, s), name in kept.items())
    expect(
        len(kept) <= spared,
        f"Finished, but still alive: {names}.",
        "a list or a dict keeps what is finished.",
    )


@on_ranks(2, 3)
def test_a_rank_holds_what_its_list_needs_and_says_so(comm):
    for homes in placements(comm.size):
        for kinds in "FB", "FBW":
            schedules = [shuffled(homes, count, kinds) for count in (7, 1)]
            bench = Bench(comm, schedules[0])
            bench.before_pass = lambda bench=bench: check_freed(bench)
            for schedule, count in zip(schedules, (7, 1), strict=True):
                bench.step(schedule, [3] * count)
                check_freed(bench, spared=0)
            got, want = bench.pipeline.most_in_flight, most_held(schedules[0][comm.rank])
            rule = remember(
                "it is the most caches ever held, in any step, divided by the rank's number of stages."
            )
            expect(got == want, f"most_in_flight is {got}, but the rank held {want}.", rule)

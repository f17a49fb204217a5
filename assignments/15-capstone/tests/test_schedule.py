from judge import checked

from harness.checks import expect, remember
from minitrain.parallel.schedules import interleaved, stage_ranks, zero_bubble_h1
from minitrain.plan.simulator import PassTimes, simulate


def on_paper(schedule):
    """With equal stages, and one second for a rank's whole share of each of F, B and W."""
    stages = len(stage_ranks(schedule))
    return simulate(schedule, [PassTimes(*[len(schedule) / stages] * 3)] * stages).seconds


def test_it_can_run():
    for ranks in 2, 4, 8:
        checked(ranks, [ranks, 2 * ranks, 4 * ranks])


def test_it_is_faster_on_paper():
    (schedule,) = checked(4, [8])
    each = max(stage_ranks(schedule).count(rank) for rank in range(4))
    rivals = {"ZB-H1": zero_bubble_h1(4, 8), f"interleaved with V = {each}": interleaved(4, 8, each)}
    for name, rival in rivals.items():
        problem = f"On paper, for P = 4 and m = 8, it takes {on_paper(schedule):g} s, and {name} {on_paper(rival):g}."
        rule = (
            remember("with one stage per rank, the last rank cannot start before second 3.")
            if each == 1
            else ""
        )
        expect(on_paper(schedule) < on_paper(rival) - 1e-9, problem, rule)

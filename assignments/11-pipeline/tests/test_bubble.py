from bubble import end_times
from orders import parsed, placements, shuffled

from harness.checks import expect, expect_close, random, remember
from minitrain.parallel.schedules import waits_for


def check(schedule, seconds):
    """No pass may end before its rank and its input allow, and one of the two must be what it waited for."""
    ends = end_times([list(own) for own in schedule], seconds)
    wanted = {each for own in schedule for each in own}
    expect(
        isinstance(ends, dict) and ends.keys() == wanted, "end_times must have a key for each Instruction."
    )
    for own in schedule:
        free = 0
        for each in own:
            arrival, length = ends.get(waits_for(each, len(seconds["F"])), 0), seconds[each.kind][each.stage]
            suspects = {
                "the pass did not wait for its input.": free + length,
                "the rank ran two passes at once.": arrival + length,
            }
            rule = remember(
                "a pass starts when its rank is free and its input is there, and takes its stage's time."
            )
            want, free = max(free, arrival) + length, ends[each]
            expect_close(f"The end of {each}", free, want, rule, suspects=suspects)


def test_the_handouts_example():
    check(parsed("F0 F1 B0 F2 B1 B2", "F0 B0 F1 B1 F2 B2"), {"F": [1, 1], "B": [2, 2]})


def test_unequal_stages_in_any_order_and_place():
    for ranks in 1, 3, 4:
        for homes in placements(ranks):
            for kinds in "FB", "FBW":
                seconds = {kind: random(kind, homes).uniform(1, 5, len(homes)).tolist() for kind in kinds}
                check(shuffled(homes, 5, kinds), seconds)


def test_orders_that_wait_for_ever():
    for lines in ["F0 B0 F1 B1", "F0 F1 B0 B1"], ["F0 B0", "B0 F0"], ["F0 B0 W0", "F0 W0 B0"]:
        try:
            end_times(parsed(*lines), {kind: [1, 1] for kind in "FBW"})
        except ValueError:
            continue
        rule = remember("no pass can start before the one that it needs has ended, even on its own rank.")
        expect(False, f"The lists {lines} can never end, but there was no ValueError.", rule)

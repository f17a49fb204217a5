from orders import written

from harness.checks import expect, remember
from minitrain.parallel.schedules import Instruction, gpipe, one_forward_one_backward

SIZES = (2, 3), (4, 8), (1, 3), (4, 2), (3, 1), (9, 31)


def lists(schedule, ranks, count):
    """Each rank's (kinds as text, where we are), once every pass is known to stand once and in ascending order."""
    got = schedule(ranks, count)
    expect(
        isinstance(got, list) and len(got) == ranks, f"{schedule.__name__} must give a list for each rank."
    )
    for rank, own in enumerate(got):
        expect(all(isinstance(each, Instruction) for each in own), "A rank's list must hold Instructions.")
        where = f"For P = {ranks} and m = {count}, {schedule.__name__} gives rank {rank}: {written(own[:20])}"
        for kind in "FB":
            rule = remember(
                "rank r has stage r, and runs each kind of pass for micro-batches 0 to m − 1 in turn."
            )
            want = [(kind, number, rank) for number in range(count)]
            expect([each for each in own if each.kind == kind] == want and len(own) == 2 * count, where, rule)
        yield "".join(each.kind for each in own), where


def test_gpipe():
    for ranks, count in SIZES:
        for kinds, where in lists(gpipe, ranks, count):
            expect(kinds == "F" * count + "B" * count, where, remember("all forward passes come first."))


def test_one_forward_one_backward():
    for ranks, count in SIZES:
        for rank, (kinds, where) in enumerate(lists(one_forward_one_backward, ranks, count)):
            ahead, want = kinds.index("B"), min(ranks - rank, count)
            idle = "too few forward passes come first, so the rank waits for a gradient while it could work."
            held = "too many forward passes come first, so the rank holds more activations than it must."
            expect(ahead == want, where, idle if ahead < want else held)
            rule = remember("from the first B on, the kinds alternate until no F is left.")
            expect(kinds[ahead:] == "BF" * (count - ahead) + "B" * ahead, where, rule)

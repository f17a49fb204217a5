from orders import steps_taken, written

from harness.checks import expect, remember
from minitrain.parallel.schedules import most_held, one_forward_one_backward, zero_bubble_h1


def test_less_idle_time_in_the_same_memory():
    for ranks, count in (2, 3), (4, 8), (3, 7), (8, 21), (1, 2), (4, 2), (5, 1):
        schedule, plain = zero_bubble_h1(ranks, count), one_forward_one_backward(ranks, count)
        expect(isinstance(schedule, list) and len(schedule) == ranks, "There must be a list for each rank.")
        size = f"For P = {ranks} and m = {count}"
        for rank, own in enumerate(schedule):
            where = f"{size}, rank {rank} has: {written(own[:30])}"
            rule = remember("without its W passes, the list is 1F1B's.")
            expect([each for each in own if each[0] != "W"] == plain[rank], where, rule)
            rule = remember("every micro-batch has one W pass, and they run in ascending order.")
            expect(
                [each for each in own if each[0] == "W"] == [("W", k, rank) for k in range(count)],
                where,
                rule,
            )
            likely = "the W passes are put off too far. A micro-batch stays in flight until its W."
            expect(most_held(own) <= ranks, f"{where}\nIt holds {most_held(own):g} micro-batches.", likely)
        steps, least = steps_taken(schedule), 3 * count + ranks - 1
        expect(steps, f"{size}, the ranks would wait for ever.", "a W pass stands before its own B.")
        problem = (
            f"{size}, with one second for each pass, the step takes {steps} seconds. It can take {least}."
        )
        expect(
            count < ranks or steps == least, problem, "W passes run so early that they hold up a B or an F."
        )

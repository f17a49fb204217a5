from orders import parsed, placements, shuffled
from relay import Bench

from harness.checks import expect, on_ranks


def check_calls(bench, schedule):
    """Go through the rank's calls in the order in which it made them."""
    own = schedule[bench.comm.rank]
    arriving = [[to for each in theirs if (to := bench.receiver(each)) in own] for theirs in schedule]
    ran, unsent, received = 0, None, [0] * len(schedule)
    for event, what in bench.events:
        if event == "send":
            unsent = None
            continue
        likely = "results wait in an outbox. Meanwhile the next rank idles, and nothing is pipelined."
        expect(not unsent, f"The result of {unsent} was still unsent at the rank's next {event}.", likely)
        if event == "pass":
            ran, unsent = ran + 1, what if bench.receiver(what) else None
        elif event == "finish":
            likely = "the rank waits for a send to end. If its neighbour does too, large messages deadlock."
            expect(ran == len(own), f"finish_sends was called after {ran} of {len(own)} passes.", likely)
        else:
            is_awaited = ran < len(own) and own[ran] in arriving[what][received[what] :]
            problem = f"After {ran} passes the rank waited for rank {what}, although its next pass could run."
            expect(
                is_awaited,
                problem,
                "it receives ahead of need. Receive only until the next pass has its input.",
            )
            received[what] += 1


@on_ranks(2, 3)
def test_results_leave_at_once_and_only_inputs_are_awaited(comm):
    for homes in placements(comm.size):
        for kinds in "FB", "FBW":
            schedule = shuffled(homes, 5, kinds)
            bench = Bench(comm, schedule)
            bench.step(schedule, [3] * 5)
            check_calls(bench, schedule)


@on_ranks(2)
def test_messages_of_megabytes(comm):
    schedule = parsed("F0 F1 B0 F2 B1 B2", "F0 B0 F1 B1 F2 B2")
    Bench(comm, schedule).step(schedule, [32_000, 32_000, 20_000])

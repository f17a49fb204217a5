import time
import weakref

import numpy as np
import pytest
from network import MOMENT, Network, is_freed, slow

from harness.checks import expect, expect_close, remember
from minitrain.parallel.overlap import Background


def test_two_calls_return_at_once_and_start_by_themselves():
    def hold(network, name, unit):
        problem = "Of two collectives, one did not return until a collective had ended."
        network.wait(("test", 0, "goes on"), problem, "the caller waits for the result, so nothing overlaps.")

    network = Network(hold)
    network.rank = 2
    background, first, second = Background(network), np.ones(1, np.float32), np.ones(2)
    expect(getattr(background, "rank", None) == 2, "`rank` is not that of the Communicator.")
    background.all_reduce(np.full(1, 5, np.float32), out=first)
    network.wait(
        ("all_reduce", 0, "starts"), "all_reduce never started.", "it is only queued until `finish`."
    )
    background.reduce_scatter(np.full(2, 5.0), out=second, accumulate=True)
    network.note("test", 0, "goes on")
    background.finish()
    network.check()
    expect(len(network.calls("ends")) == 2, "finish returned with a collective unfinished.")
    expect_close("all_reduce's `out`", first, [5], "`out` was not passed on.")
    expect_close("reduce_scatter's `out`", second, [6, 6], "`out` or `accumulate` was not passed on.")


def test_they_run_in_order_and_at_most_two_are_in_flight():
    network = Network(slow)
    background, outs = Background(network), [np.ones(unit + 1) for unit in range(4)]
    for unit, out in enumerate(outs):
        background.reduce_scatter(np.full(unit + 1, 5.0), out=out)
        network.check()
        flying = unit + 1 - len(network.calls("ends"))
        likely = "there is no limit, so a slow network lets every unit's whole gradient pile up."
        expect(flying <= 2, f"A call returned with {flying} collectives in flight.", likely)
    background.finish(leave=1)
    expect(len(network.calls("ends")) >= 3, "finish(leave=1) left more than one collective unfinished.")
    background.finish()
    network.check()
    order = [unit for _, unit in network.calls("ends")]
    expect(order == [0, 1, 2, 3], f"After finish(), the collectives that had ended were {order}, not 0 to 3.")
    expect_close("`out` without `accumulate`", outs[1], [5, 5], "`accumulate` was not passed on as it is.")


def test_finish_leaves_what_it_may():
    def hold(network, name, unit):
        if unit:
            problem = "finish(leave=1) waited for the last collective too."
            network.wait(
                ("test", 0, "goes on"),
                problem,
                remember("wait for the oldest, and only while too many are left."),
            )

    network = Network(hold)
    background = Background(network)
    for size in (1, 2):
        background.all_reduce(np.ones(size), out=np.ones(size))
    background.finish(leave=1)
    network.note("test", 0, "goes on")
    background.finish()
    network.check()


def test_a_gradient_is_neither_copied_nor_kept():
    network, x, seen = Network(), np.ones(3), []
    network.reduce_scatter = lambda x, out, accumulate=False: seen.append(id(x))
    background, reference = Background(network), weakref.ref(x)
    background.reduce_scatter(x, out=np.ones(3))
    background.finish()
    expect(
        seen == [id(x)], "The Communicator got a copy of x.", remember("a copy costs a whole unit's memory.")
    )
    del x
    expect(is_freed(reference), "After finish, x is still alive.", "finished jobs are kept in a list.")


@pytest.mark.parametrize("later", [0, 1, 3])
def test_an_error_reaches_the_caller_also_when_later_collectives_succeed(later):
    def hold(network, name, unit):
        if unit == 0:
            network.note("test", 0, "fails")
            raise ConnectionError

    network = Network(hold)
    background = Background(network)
    try:
        background.all_reduce(np.ones(1), out=np.ones(1))
        network.wait(("test", 0, "fails"), "all_reduce never started.", "it is only queued until `finish`.")
        time.sleep(MOMENT)  # Its Future is done by now.
        for _ in range(later):
            background.reduce_scatter(np.ones(2), out=np.ones(2))
        background.finish()
    except ConnectionError:
        return
    likely = (
        "the error was lost: a Future was dropped without asking for its result, perhaps because it was done."
    )
    expect(
        False, f"A collective raised an error, but neither the {later} calls after it nor finish did.", likely
    )


def test_the_callers_rules_for_overflow_apply():
    seen = []
    background = Background(Network(lambda *_: seen.append(np.geterr()["over"])))
    for rule, collective in (("ignore", background.all_reduce), ("raise", background.reduce_scatter)):
        with np.errstate(over=rule):
            collective(np.ones(1), out=np.ones(1))
    background.finish()
    problem = f"Two collectives were asked for under over='ignore' and 'raise', but ran under {seen}."
    expect(seen == ["ignore", "raise"], problem, remember("each thread has its own np.errstate."))

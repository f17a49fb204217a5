import weakref
from types import SimpleNamespace

import numpy as np
from network import Network, is_freed, slow

from harness.checks import expect, expect_close, remember
from minitrain.parallel.overlap import Background


def make_stages(count=4):
    return [SimpleNamespace(parameters=np.full(unit + 1, unit + 1, np.float32)) for unit in range(count)]


def gathers(background, network):
    """The units so far. Collectives run in order, so one more that has ended shows that none is left."""
    background.all_reduce(np.ones(9), out=np.ones(9))
    background.finish()
    network.check()
    return [unit for name, unit in network.calls() if name == "all_gather"]


def test_each_gather_starts_the_next_and_no_more():
    network, stages = Network(), make_stages()
    background = Background(network)
    background.announce(stage for stage in stages)
    likely = remember("only ZeRO-3 gathers, and under the other stages such a prefetch would be wasted.")
    expect(not gathers(background, network), "announce started a gather.", likely)
    for unit, stage in enumerate(stages):
        whole = background.all_gather(stage.parameters)
        expect_close(
            f"Unit {unit}'s whole buffer", whole, stage.parameters, "it is another unit's, or a Future."
        )
        got, want = gathers(background, network), list(range(min(unit + 2, 4)))
        likely = (
            "nothing is prefetched."
            if len(got) < len(want)
            else remember("prefetching further costs memory.")
        )
        if len(set(got)) < len(got):
            likely = "a unit that was prefetched is gathered again."
        expect(got == want, f"After unit {unit} asked, the gathers were of units {got}, not {want}.", likely)
        reference = weakref.ref(whole)
        del whole
        expect(is_freed(reference), "A whole buffer outlives its use.", "its Future is kept, and holds it.")


def test_a_gather_does_not_wait_for_the_next():
    def hold(network, name, unit):
        problem = f"The call for unit {unit - 1} did not return before unit {unit} was gathered."
        if unit:
            network.wait(
                ("test", unit - 1, "computes"), problem, "it waits for the prefetch, which hides nothing."
            )

    network, stages = Network(hold), make_stages()
    background = Background(network)
    background.announce(stages)
    for unit, stage in enumerate(stages):
        background.all_gather(stage.parameters)
        network.note("test", unit, "computes")
    network.check()


def test_a_second_pass_in_another_order_sees_new_weights():
    background, stages = Background(Network()), make_stages(3)
    for order in (stages, stages[::-1], stages):
        background.announce(iter(order))
        for stage in order:
            whole = background.all_gather(stage.parameters)
            expect_close("A whole buffer", whole, stage.parameters, "a gather of the last pass was reused.")
        for stage in stages:
            stage.parameters += 10


def test_gathers_queue_behind_reductions_and_one_with_out_is_deferred():
    network, stages, out = Network(slow), make_stages(1), np.zeros(3)
    background = Background(network)
    background.announce(stages)
    background.reduce_scatter(np.ones(2), out=np.ones(2))
    background.all_gather(stages[0].parameters)
    expect(background.all_gather(np.ones(3), out=out) is out, "all_gather with `out` must return `out`.")
    background.finish()
    network.check()
    got, want = network.calls("ends"), [("reduce_scatter", 1), ("all_gather", 0), ("all_gather", 2)]
    expect(
        got == want,
        f"After finish, {got} had ended, not {want}.",
        remember("a gather with `out` is deferred too."),
    )


def test_a_gather_with_out_returns_at_once_and_counts_as_in_flight():
    def hold(network, name, unit):
        problem = "all_gather with `out` did not return until the gather had ended."
        network.wait(("test", 0, "goes on"), problem, "it waits for the result, but nobody reads `out` yet.")
        slow(network, name, unit)

    network = Network(hold)
    background = Background(network)
    for unit in range(4):
        background.all_gather(np.ones(unit + 1), out=np.ones(unit + 1))
        if unit == 1:
            network.note("test", 0, "goes on")
        network.check()
        flying = unit + 1 - len(network.calls("ends"))
        likely = "gathers with `out` are left out of the limit."
        expect(flying <= 2, f"A call returned with {flying} collectives in flight.", likely)
    background.finish()


def test_a_gather_that_was_not_announced_is_refused_also_among_equal_units():
    background = Background(Network())
    stages = [SimpleNamespace(parameters=np.zeros(3)) for _ in range(4)]
    background.announce(stages)
    background.all_gather(stages[0].parameters)
    try:
        background.all_gather(stages[2].parameters)
    except RuntimeError:
        return
    likely = "the order is not checked, or only by shape or by value. Equal units differ only by `is`."
    expect(False, "Unit 2 asked when unit 1 was announced, and no RuntimeError was raised.", likely)

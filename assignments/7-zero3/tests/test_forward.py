from harness.checks import expect, on_ranks
from minitrain import nn
from minitrain.parallel.zero3 import Zero3
from stages import Bench, check_forward


@on_ranks(2, 3, 4)
def test_each_rank_gets_its_own_output(comm):
    bench = Bench(comm, Zero3)
    for step in (1, 2):
        bench.load(step)
        check_forward(bench, step, *bench.batch(step, comm.rank))


@on_ranks(2, 3, 4)
def test_only_rank_0_has_a_micro_batch(comm):
    bench = Bench(comm, Zero3)
    bench.load(1)
    check_forward(bench, 1, *(bench.batch() if comm.rank == 0 else (None, None)), busy=1)


@on_ranks(2)
def test_the_context_is_passed_on(comm):
    bench, context, seen = Bench(comm, Zero3), nn.Context(training=False), []
    bench.load(1)
    forward = bench.unit.forward
    bench.unit.forward = lambda x, context: seen.append(context) or forward(x, context)
    bench.stage.forward(bench.batch()[0], context)
    problem = "The unit did not run exactly once, with the context that forward was given."
    expect(
        len(seen) == 1 and seen[0] is context,
        problem,
        "a new Context was made, so evaluation would use dropout.",
    )

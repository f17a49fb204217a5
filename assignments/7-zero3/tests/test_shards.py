from harness.checks import expect_close, on_ranks, remember
from minitrain.parallel.zero3 import Zero3
from stages import Bench, check_fields


@on_ranks(2, 3, 4)
def test_the_fields_describe_one_shard(comm):
    check_fields(Bench(comm, Zero3))


@on_ranks(3)
def test_zero_gradients_clears_only_the_gradients(comm):
    bench = Bench(comm, Zero3)
    mine = bench.shard(bench.weights(1))
    bench.stage.parameters[...] = bench.stage.gradients[...] = mine
    bench.stage.zero_gradients()
    expect_close("`gradients`", bench.stage.gradients, 0 * mine, "zero_gradients did not clear them.")
    expect_close(
        "`parameters`", bench.stage.parameters, mine, remember("zero_gradients must leave them alone.")
    )

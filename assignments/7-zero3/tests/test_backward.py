from harness.checks import expect, on_ranks
from minitrain.parallel.zero3 import Zero3
from stages import Bench, check_steps, check_values


@on_ranks(2, 3, 4)
def test_one_micro_batch_per_rank(comm):
    check_steps(Bench(comm, Zero3), busy=[comm.size])


@on_ranks(2, 3, 4)
def test_three_rounds_with_idle_ranks_in_the_last(comm):
    check_values(comm, Zero3, busy=[comm.size, comm.size, 1])


@on_ranks(2)
def test_the_optimisers_two_arrays_are_never_replaced(comm):
    bench = Bench(comm, Zero3)
    arrays = {name: getattr(bench.stage, name) for name in ("parameters", "gradients")}
    check_steps(bench, busy=[comm.size])
    for name, array in arrays.items():
        likely = f"`self.{name} = …` makes a new array, which the optimiser never sees. Change it in place."
        expect(getattr(bench.stage, name) is array, f"`{name}` was replaced by another array.", likely)

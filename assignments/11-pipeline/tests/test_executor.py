import numpy as np
from orders import parsed, placements, shuffled
from relay import Bench

from harness.checks import on_ranks


@on_ranks(2)
def test_the_handouts_example(comm):
    schedule = parsed("F0 F1 B0 F2 B1 B2", "F0 B0 F1 B1 F2 B2")
    Bench(comm, schedule).step(schedule, [3, 3, 3])


@on_ranks(2, 3)
def test_any_schedule_for_two_steps(comm):
    for kinds, dtype in ("FB", np.float64), ("FBW", np.float32):
        for homes in placements(comm.size):
            first, second = shuffled(homes, 5, kinds), shuffled(homes, 3, kinds)
            bench = Bench(comm, first, dtype)
            bench.step(first, [3, 3, 4, 3, 2])
            bench.step(second, [3, 3, 3])

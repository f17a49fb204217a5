"""Measure the reference solution's memory on real ranks, for two models of the same size."""

import runpy
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np

from minitrain import launch
from minitrain.course.lectures import panels, save

SOLUTION, SIZES = str(Path(__file__).parents[1] / "zero3_mlp.py"), (1, 2, 4)
DEEP, WIDE = (250,) * 17, (1000, 1000)  # A million weights each.


def memory(comm, widths):
    """MB at rest, and at the peak of a round."""
    build = runpy.run_path(SOLUTION)["ShardedMLP"]
    layers = ((np.zeros(shape, np.float32), np.zeros(shape[1], np.float32)) for shape in pairwise(widths))
    tracemalloc.start()
    model = build(comm, layers)
    tracemalloc.reset_peak()
    model.accumulate(np.ones((1, widths[0]), np.float32), np.zeros(1, int), comm.size)
    found = np.array(tracemalloc.get_traced_memory()) / 1e6
    tracemalloc.stop()
    return found


def measure(world):
    return [memory(world.split(world.rank // size), DEEP) for size in SIZES], memory(world, WIDE)


deep, wide = launch(measure, 4)[0]
figure, (axes,) = panels("MB per rank for 16 layers of 250 × 250, in float32 with Adam")
rest, peak = np.transpose(deep)
axes.barh([f"N = {size}" for size in SIZES], rest, label="at rest")
axes.barh([f"N = {size}" for size in SIZES], peak - rest, left=rest, label="more at the peak of a round")
axes.invert_yaxis()
axes.legend()
lines = [
    f"  {name:<24}at rest {rest:.0f} MB, at the peak {peak / rest:.1f} times that"
    for name, (rest, peak) in {"16 layers of 250 × 250": deep[-1], "1 layer of 1000 × 1000": wide}.items()
]
ending = "\nYour own peak may differ. But no way of sharding helps while one layer is the whole model."
save(__file__, figure, "\n".join(["Measured for the reference solution, on 4 ranks:\n", *lines, ending]))

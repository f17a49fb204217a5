"""Simulate some plain plans for the assignment's model and cluster."""

import runpy
from pathlib import Path

import numpy as np

from minitrain.course.lectures import panels, save
from minitrain.plan.gpu.step import predict_step
from minitrain.plan.gpu.strategy import Strategy

PROBLEM = runpy.run_path(str(Path(__file__).parents[1] / "problem.py"))
PLANS = {
    "T = 8, D = 8, ZeRO-3": {"tp_size": 8, "replicas": 8, "zero_stage": "zero3"},
    "T = 8, P = 2, D = 4, ZeRO-3": {"tp_size": 8, "pp_size": 2, "replicas": 4, "zero_stage": "zero3"},
    "T = 8, P = 4, D = 2, ZeRO-1": {"tp_size": 8, "pp_size": 4, "replicas": 2, "zero_stage": "zero1"},
    "T = 8, P = 8": {"tp_size": 8, "pp_size": 8},
}


def figures(name, batch_size):
    strategy = Strategy(batch_size=batch_size, sequence_parallel=True, **PLANS[name])
    return predict_step(PROBLEM["MODEL"], PROBLEM["CLUSTER"], strategy)


rows = [figures(name, 16) for name in PLANS]
parts = {"compute": [row["compute_seconds"] for row in rows]}
parts |= {
    f"{name} traffic": [r["seconds_by_group"][name] for r in rows] for name in ("tensor", "data", "pipeline")
}
parts["bubble"] = [row["bubble_seconds"] for row in rows]
figure, (axes,) = panels("seconds per step, with 1F1B")
left = np.zeros(len(rows))
for name, seconds in parts.items():
    axes.barh(list(PLANS), seconds, left=left, label=name)
    left += seconds
axes.invert_yaxis()
axes.legend()
zero3, pipeline = ([figures(name, size)["mfu"] for size in (16, 256)] for name in (*PLANS,)[::3])
answer = f"""
Simulated MFU, with batches of 16 and 256:

  T = 8, D = 8, ZeRO-3   {zero3[0]:.0%} and {zero3[1]:.0%}
  T = 8, P = 8           {pipeline[0]:.0%} and {pipeline[1]:.0%}

It falls further behind. ZeRO-3 pays for every micro-batch, and a pipeline pays for its bubble once per step.
"""
save(__file__, figure, answer)

"""Which tensors differ most between the checkpoints of two runs."""

import math
from pathlib import Path

import numpy as np
from tabulate import tabulate

from minitrain.runs.stored_weights import CheckpointWeights

_MOST_SHOWN = 5


def tensor_differences(base: Path, other: Path) -> str:
    """A sentence on the two checkpoints, and a table of the weights and buffers that differ most.

    A tensor's relative difference is its largest difference over its largest entry.
    """
    ours, theirs = CheckpointWeights(base), CheckpointWeights(other)
    steps = ours.step, theirs.step
    if steps[0] != steps[1]:
        return f"their checkpoints are of steps {steps[0]:,} and {steps[1]:,}, so no tensors are compared"
    gaps, compared = [], 0
    for name in (name for name in ours if name in theirs):
        a, b = ours[name].astype(np.float64), theirs[name].astype(np.float64)
        compared += a.shape == b.shape
        if a.shape == b.shape and not np.array_equal(a, b, equal_nan=True):
            finite = np.isfinite(a).all() and np.isfinite(b).all()
            absolute = float(np.abs(a - b).max()) if finite else math.inf
            relative = absolute / float(max(np.abs(a).max(), np.abs(b).max())) if finite else math.inf
            gaps.append((name, relative, absolute))
    text = f"{len(gaps) or 'none'} of {compared} tensors differ at step {steps[0]:,}"
    if unmatched := len({*ours, *theirs}) - compared:
        text += f"; {unmatched} more are in one model only, or in another shape"
    worst = sorted(gaps, key=lambda gap: -gap[1])[:_MOST_SHOWN]
    rows = [(name, f"{relative:.1e}", f"{absolute:.1e}") for name, relative, absolute in worst]
    table = tabulate(rows, ("tensors that differ most", "relative", "absolute"), disable_numparse=True)
    return f"{text}\n{table}" if gaps else text

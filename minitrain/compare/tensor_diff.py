"""Which tensors differ most between the checkpoints of two runs."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minitrain.runs.stored_weights import CheckpointWeights


@dataclass(frozen=True)
class TensorGap:
    name: str
    relative: float  # The largest difference over the largest entry.
    absolute: float


def tensor_gaps(base: Path, other: Path) -> tuple[str, list[TensorGap]]:
    """A sentence on the two checkpoints, and the weights and buffers that differ, the worst first."""
    ours, theirs = CheckpointWeights(base), CheckpointWeights(other)
    steps = ours.step, theirs.step
    if steps[0] != steps[1]:
        return f"their checkpoints are of steps {steps[0]:,} and {steps[1]:,}, so no tensors are compared", []
    gaps, compared = [], 0
    for name in (name for name in ours if name in theirs):
        a, b = ours[name].astype(np.float64), theirs[name].astype(np.float64)
        compared += a.shape == b.shape
        if a.shape == b.shape and not np.array_equal(a, b, equal_nan=True):
            finite = np.isfinite(a).all() and np.isfinite(b).all()
            absolute = float(np.abs(a - b).max()) if finite else math.inf
            relative = absolute / float(max(np.abs(a).max(), np.abs(b).max())) if finite else math.inf
            gaps.append(TensorGap(name, relative, absolute))
    text = f"{len(gaps) or 'none'} of {compared} tensors differ at step {steps[0]:,}"
    if unmatched := len({*ours, *theirs}) - compared:
        text += f"; {unmatched} more are in one model only, or in another shape"
    return text, sorted(gaps, key=lambda gap: -gap.relative)

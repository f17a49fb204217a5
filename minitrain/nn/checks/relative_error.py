"""How far a tensor is from the one that it should equal."""

import math

import numpy as np

from minitrain.nn.arrays import Array


def relative_error(ours: Array | None, theirs: Array | None, floor: float = 0.0) -> float:
    """max |ours − theirs| / max(max |theirs|, floor). Infinite if either is missing, misshapen or not finite."""
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return math.inf
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return math.inf
    error = float(np.abs(ours.astype(np.float64) - theirs).max())
    scale = max(float(np.abs(theirs).max()), floor)
    return error / scale if scale else math.inf if error else 0.0

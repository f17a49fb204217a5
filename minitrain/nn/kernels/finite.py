"""A look for infinities and NaN that is cheap enough for every gradient of every step."""

import math

import numpy as np

from minitrain.nn.arrays import Array


def is_finite(flat: Array) -> bool:
    """One such value spoils the dot product, which takes one pass. Only if that fails is a closer look needed."""
    return math.isfinite(np.vdot(flat, flat)) or bool(np.isfinite(flat).all())

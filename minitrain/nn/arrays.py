"""Type names shared by the whole package."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
# Whatever a layer's forward keeps for its backward: activations, never weights or views of weights.
Cache: TypeAlias = Any

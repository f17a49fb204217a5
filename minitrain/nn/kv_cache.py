"""The key-value cache. A token's keys and values never depend on later tokens, so sampling computes them once.

A new token then costs one row of scores, not a pass over the whole window.
"""

import numpy as np

from minitrain.errors import UsageError
from minitrain.nn.arrays import Array


class KVCache:
    """Room for the keys and values of `capacity` tokens, in each attention layer.

    Give the model only the new tokens, and `Context(training=False, kv_cache=cache, places=their places)`.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: dict[object, tuple[Array, int]] = {}  # (2, N, H, capacity, D), and how much is filled.

    def extend(self, layer: object, k: Array, v: Array, places: Array | None) -> tuple[Array, Array]:
        """Store k and v (N, H, L, D) at `places`, and return those of all tokens up to the last of them."""
        if layer not in self._layers:
            self._layers[layer] = np.empty((2, *k.shape[:2], self.capacity, k.shape[3]), k.dtype), 0
        stored, start = self._layers[layer]
        end = start + k.shape[2]
        if places is None or places.tolist() != list(range(start, end)):
            raise UsageError(
                f"the key-value cache holds {start} tokens, so give places=np.arange({start}, {end})"
            )
        if end > self.capacity:
            raise UsageError(f"the key-value cache has room for {self.capacity} tokens, not {end}")
        stored[0, :, :, start:end], stored[1, :, :, start:end] = k, v
        self._layers[layer] = stored, end
        return stored[0, :, :, :end], stored[1, :, :, :end]

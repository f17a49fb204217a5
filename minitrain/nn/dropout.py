"""Dropout whose mask belongs to the example, not to the rank that happens to hold it."""

import math

import numpy as np

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.hyperparameters import plain
from minitrain.nn.layer import Context, Layer
from minitrain.randomness import uniform_per_example


class Dropout(Layer):
    def __init__(self, rate: float) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"the dropout rate must be at least 0 and below 1, not {rate}")
        self.rate = plain(rate)

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """In training y = x · keep / (1 − rate), each keep being 0 with probability `rate`; else y = x."""
        if not context.training or self.rate == 0:
            return x, None
        indices = np.arange(len(x)) if context.indices is None else context.indices
        draws = uniform_per_example(indices, math.prod(x.shape[1:]), "dropout", *context.draw(self.name))
        keep = draws.reshape(x.shape) >= self.rate
        return x * keep / (1 - self.rate), keep

    def backward(self, dy: Array, cache: Cache) -> Array:
        """dx = dy · keep / (1 − rate)."""
        keep = cache
        return dy if keep is None else dy * keep / (1 - self.rate)

"""Dropout whose mask belongs to the example, not to the rank that happens to hold it."""

import math

import numpy as np

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.nn.hyperparameters import plain
from minitrain.nn.layer import Layer, SplitRule
from minitrain.randomness import uniform_at


class Dropout(Layer):
    is_tokenwise = True
    # (i, n) if x has only the i-th of n equal shares of the features, as on a tensor-parallel rank.
    share = (0, 1)

    def __init__(self, rate: float) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"the dropout rate must be at least 0 and below 1, not {rate}")
        self.rate = plain(rate)

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """In training y = x · keep / (1 − rate), each keep being 0 with probability `rate`; else y = x."""
        if not context.training or self.rate == 0:
            return x, None
        indices = np.arange(len(x)) if context.indices is None else context.indices
        entries = self._entries(x.shape[1:], context.places)
        keep = uniform_at(indices, entries, "dropout", *context.draw(self.name)).reshape(x.shape) >= self.rate
        return x * keep / (1 - self.rate), keep

    def backward(self, dy: Array, cache: Cache) -> Array:
        """dx = dy · keep / (1 − rate)."""
        keep = cache
        return dy if keep is None else dy * keep / (1 - self.rate)

    def split_rule(self) -> SplitRule:
        return SplitRule()

    def _entries(self, shape: tuple[int, ...], places: Array | None) -> Array:
        """The number that each value has in its whole example, so that a part gets its part of the whole mask."""
        *leading, features = shape or (1,)
        rows = np.arange(math.prod(leading))
        if places is not None and leading:
            per_token = math.prod(leading[1:])
            rows = np.add.outer(places * per_token, np.arange(per_token))
        share, shares = self.share
        entries: Array = np.add.outer((rows * shares + share) * features, np.arange(features))
        return entries

"""Cut attention's L × L scores into tiles, each with its part of the causal, document and dropout masks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from minitrain.nn.arrays import Array
from minitrain.nn.forward_context import Context
from minitrain.randomness import uniform_at

ROWS, COLUMNS = 128, 1024  # A tile of this size stays in a core's own cache.


@dataclass(frozen=True)
class Tile:
    queries: tuple[slice, int, slice]  # Examples, a head and tokens: an index into Q.
    keys: tuple[slice, int, slice]  # The same for K and V.
    hidden: Array | None  # True where a query may not see a key. None if it may see all.
    keep: Array | None  # Dropout's mask.
    dropout: float

    def drop(self, values: Array) -> Array:
        return values if self.keep is None else values * self.keep / (1 - self.dropout)


Tiles = Iterator[Tile]


@dataclass(frozen=True)
class Masks:
    """What decides the masks of one pass through one layer. They are made per tile, and never stored."""

    heads: range  # The numbers that these query heads have in the whole model.
    kv_heads: int
    window: int
    indices: Array  # (N,): the examples' places in the data set.
    starts: Array | None  # [n, i]: where the document of the query at place i starts.
    dropout: float
    key: tuple[int | str, ...]  # Of the dropout.

    def tiles(self, query_places: Array, key_places: Array) -> Tiles:
        """The tiles in which a query may see a key. The tokens' places in the window are in ascending order."""
        heads_per_kv_head = len(self.heads) // self.kv_heads
        for examples, rows, columns in _cuts(len(self.indices), query_places, key_places):
            i, j = query_places[rows], key_places[columns]
            hidden = self._hidden(examples, i, j)
            if hidden is not None and hidden.all():
                continue
            for head, number in enumerate(self.heads):
                queries, keys = (examples, head, rows), (examples, head // heads_per_kv_head, columns)
                yield Tile(queries, keys, hidden, self._keep(examples, number, i, j), self.dropout)

    def _hidden(self, examples: slice, i: Array, j: Array) -> Array | None:
        """The query at place i sees the key at place j if start ≤ j ≤ i."""
        hidden: Array | None = i[:, None] < j if i[0] < j[-1] else None
        if self.starts is not None and (starts := self.starts[examples, i, None]).max() > j[0]:
            hidden = j < starts if hidden is None else (j < starts) | hidden
        return hidden

    def _keep(self, examples: slice, head: int, i: Array, j: Array) -> Array | None:
        """Entries (i, j) of the very mask that plain attention draws."""
        if not self.dropout:
            return None
        entries = i[:, None] * self.window + j
        return uniform_at(self.indices[examples], entries, "attention", head, *self.key) >= self.dropout


class Heads(Protocol):
    """An attention layer."""

    name: str
    heads: int
    first_head: int
    dropout: float


def masks_of(layer: Heads, context: Context, examples: int, kv_heads: int, places: Array) -> Masks:
    """For queries at these `places`."""
    starts = None
    if context.documents is not None:
        starts = np.zeros((examples, places.max() + 1), int)
        starts[:, places] = places - context.positions
    dropout = layer.dropout if context.training else 0.0
    return Masks(
        range(layer.first_head, layer.first_head + layer.heads),
        kv_heads,
        context.window or len(places),
        np.arange(examples) if context.indices is None else context.indices,
        starts,
        dropout,
        context.draw(layer.name) if dropout else (),
    )


def _cuts(examples: int, query_places: Array, key_places: Array) -> Iterator[tuple[slice, slice, slice]]:
    """Examples, rows and columns. Keys near the diagonal get tiles of their own, so the others need no mask."""
    largest = min(len(query_places), ROWS) * min(len(key_places), COLUMNS)
    together = ROWS * COLUMNS // largest
    for first in range(0, examples, together):
        for top in range(0, len(query_places), ROWS):
            places = query_places[top : top + ROWS]
            diagonal, end = np.searchsorted(key_places, [places[0], places[-1] + 1])
            for left, right in pairwise([*range(0, diagonal, COLUMNS), *range(diagonal, end, COLUMNS), end]):
                yield slice(first, first + together), slice(top, top + ROWS), slice(left, right)

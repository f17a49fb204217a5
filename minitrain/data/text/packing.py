"""Rows of different lengths as windows of one length: padded, or packed with several rows in a window.

    padded     a a a · · · · ·        packed       a a a b b c c ·
               b b · · · · · ·        documents    0 0 0 1 1 2 2 3
               c c · · · · · ·

Padding has the target −100 and comes last, where causal attention hides it from the row. Packing wastes less,
but the model must be told the `documents`, so that positions restart and attention stops at each row's start.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

from minitrain.data.text.masking import Document
from minitrain.nn.arrays import Array
from minitrain.nn.checks.tokens import IGNORED


@dataclass(frozen=True)
class PaddedRows:
    """Example i is the rows `windows[i]`, one after the other, and then padding up to `length`."""

    windows: list[list[Document]]
    length: int

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        inputs, targets = np.zeros(self.length, np.int64), np.full(self.length, IGNORED, np.int64)
        joined: Array = np.concatenate(self.windows[index], axis=1)
        inputs[: joined.shape[1]], targets[: joined.shape[1]] = joined
        return inputs, targets


class PackedRows(PaddedRows):
    def documents(self, indices: Array) -> Array:
        """(n, L): which row of its window each token is from. The padding counts as one more row."""
        ids = np.empty((len(indices), self.length), np.int64)
        for window, index in zip(ids, indices, strict=True):
            lengths = [len(document.inputs) for document in self.windows[index]]
            window[:] = np.repeat(np.arange(len(lengths) + 1), [*lengths, self.length - sum(lengths)])
        return ids


def padded(documents: list[Document], length: int) -> PaddedRows:
    return PaddedRows([[document] for document in documents], length)


def packed(documents: list[Document], length: int) -> PackedRows:
    """Best fit: each row in turn goes into the fullest window that has room for all of it."""
    windows: list[list[Document]] = []
    rooms: list[tuple[int, int]] = []  # Sorted pairs of a window's free places and its index.
    for document in documents:
        size = len(document.inputs)
        best = bisect_left(rooms, (size, 0))
        if best < len(rooms):
            free, index = rooms.pop(best)
        else:
            free, index = length, len(windows)
            windows.append([])
        windows[index].append(document)
        if free > size:
            insort(rooms, (free - size, index))
    return PackedRows(windows, length)

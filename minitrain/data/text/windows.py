"""Text as a language model sees it: one long row of tokens, cut into windows."""

from dataclasses import dataclass

import numpy as np

from minitrain.data.text.token_files import TokenFile
from minitrain.nn.arrays import Array

Tokens = Array | TokenFile


@dataclass(frozen=True)
class Windows:
    """The tokens at `places` as examples. Window i is tokens iL to iL + L: L inputs, and the next of each."""

    tokens: Tokens
    places: range
    length: int

    def __len__(self) -> int:
        return max(len(self.places) - 1, 0) // self.length

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        start = self.places[range(len(self))[index] * self.length]
        window = self.tokens[start : start + self.length + 1].astype(np.int64)
        return window[:-1], window[1:]


def split(train: Tokens, test: Tokens | None, length: int) -> tuple[Windows, Windows]:
    """Without `test`, the first ⌊0.9n⌋ of the n tokens train, and the rest test."""
    if test is not None:
        return Windows(train, range(len(train)), length), Windows(test, range(len(test)), length)
    cut = len(train) * 9 // 10
    return Windows(train, range(cut), length), Windows(train, range(cut, len(train)), length)

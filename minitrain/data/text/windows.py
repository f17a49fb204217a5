"""Text as a language model sees it: one long row of tokens, cut into windows."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from minitrain.errors import UsageError
from minitrain.nn.arrays import Array, DType


class Tokenizer(Protocol):
    def encode(self, text: str) -> Array: ...

    def decode(self, tokens: Iterable[int]) -> str: ...


@dataclass(frozen=True)
class Characters:
    """The simplest tokenizer: token i is `characters[i]`."""

    characters: str

    def encode(self, text: str) -> Array:
        if unknown := set(text) - set(self.characters):
            first = min(unknown, key=text.index)
            line = text.count("\n", 0, text.index(first)) + 1
            raise UsageError(
                f"{first!r} (U+{ord(first):04X}) in line {line} is outside the vocabulary: the model knows only "
                f"the {len(self.characters)} characters of the text that it was first trained on"
            )
        token = {character: number for number, character in enumerate(self.characters)}
        return np.fromiter(map(token.__getitem__, text), np.int32, len(text))

    def decode(self, tokens: Iterable[int]) -> str:
        return "".join(self.characters[token] for token in tokens)


@dataclass(frozen=True)
class TokenFile:
    """Tokens on disk. Each slice is mapped anew, since what is read of a lasting map stays resident."""

    path: Path
    dtype: DType
    offset: int  # Of the first token, in bytes.
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, part: slice) -> Array:
        return np.array(np.memmap(self.path, self.dtype, "r", self.offset, (self.count,))[part])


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

"""What text, tokens and rows all become, and the check that a model has each of their tokens."""

from dataclasses import dataclass

from minitrain.data.text.packing import PaddedRows
from minitrain.data.text.windows import Windows
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array

_LARGEST_VOCABULARY = 1 << 22  # Some ten times any published model's.


@dataclass(frozen=True)
class Text:
    train: Windows | PaddedRows
    test: Windows | PaddedRows
    vocabulary: int
    characters: str | None  # The tokenizer, if it was made from this text.
    fingerprint: str
    description: str  # One line: what was read.
    source: str = ""  # Loads the same data again, from any folder.
    test_source: str | None = None


def largest_token(tokens: Array, vocabulary: int | None, origin: object, first_place: int = 0) -> int:
    limit, largest = vocabulary or _LARGEST_VOCABULARY, int(tokens.max())
    if tokens.min() < 0 or largest >= limit:
        place = int(((tokens < 0) | (tokens >= limit)).argmax())
        raise UsageError(
            f"{origin}: token {tokens[place]}, at position {first_place + place:,}, is outside the vocabulary, "
            f"which {'runs' if vocabulary else 'can run'} from 0 to {limit - 1}"
        )
    return largest

"""The tokenizer that a model in Hugging Face's format brings."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from minitrain.errors import UsageError, import_extra
from minitrain.interop.huggingface.gpt2 import TOKENIZER, required_file
from minitrain.nn.arrays import Array


class Tokenizer:
    """Text to tokens and back, as the `tokenizers` library reads it from a tokenizer.json."""

    def __init__(self, path: Path) -> None:
        library = import_extra("tokenizers", "a published model's tokenizer")
        self.path = path
        try:
            described = library.Tokenizer.from_file(str(path))
        except Exception as error:  # It raises nothing narrower.
            raise UsageError(f"{path} is damaged: {error}") from error
        # A file may ask for texts to be cut or padded to one length. Versions before 1.0 have no `compile`.
        if hasattr(described, "compile"):
            described.truncation = described.padding = None
            self._tokenizer = described.compile()
        else:
            described.no_truncation()
            described.no_padding()
            self._tokenizer = described

    def encode(self, text: str) -> Array:
        try:
            return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
        except Exception as error:
            raise UsageError(
                f"the text has a character that {self.path} has no token for ({error})"
            ) from error

    def decode(self, tokens: Iterable[int]) -> str:
        """Bytes that are not yet a whole character come out as U+FFFD."""
        return str(self._tokenizer.decode([int(token) for token in tokens], skip_special_tokens=False))


def gpt2_tokenizer(source: str | Path) -> Tokenizer:
    return Tokenizer(required_file(source, TOKENIZER))

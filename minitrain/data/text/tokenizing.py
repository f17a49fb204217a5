"""Text to tokens: what a tokenizer must do, the simplest one, and how to give it a text of any length."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, Protocol

import numpy as np

from minitrain.errors import UsageError
from minitrain.nn.arrays import Array

Message = dict[str, Any]  # {"role": "user", "content": "…"}

END = "\0"  # The end token of a model of characters. No text file holds it.
_OVERLAP = 256  # Characters on each side of a cut that may affect its tokens.
_END_OF_WORD = re.compile(r"(?<=\w)\W")


class Tokenizer(Protocol):
    @property
    def size(self) -> int:
        """One more than its largest token."""

    @property
    def start_token(self) -> int | None:
        """What goes before every text, if anything does."""

    @property
    def end_token(self) -> int | None:
        """What follows a finished text, if anything does."""

    @property
    def stop_tokens(self) -> frozenset[int]:
        """Those at which sampling stops."""

    def encode(self, text: str) -> Array:
        """The text's own tokens: neither a start nor an end token is added."""

    def decode(self, tokens: Iterable[int]) -> str: ...

    def chat_text(self, messages: list[Message], add_generation_prompt: bool) -> str:
        """A conversation as the model reads it, perhaps followed by what opens the assistant's answer."""


class Characters:
    """The simplest tokenizer: token i is `characters[i]`."""

    def __init__(self, characters: str) -> None:
        self.characters, self.size = characters, len(characters)
        self.tokens = {character: token for token, character in enumerate(characters)}
        self.start_token = None
        self.end_token = self.tokens.get(END)
        self.stop_tokens = frozenset(() if self.end_token is None else (self.end_token,))

    @property
    def chat_template(self) -> str:
        """Lines like "user: Hello". An answer ends with the end token, if there is one."""
        after_answer = r"\n" if self.end_token is None else r"\x00"
        return (
            "{% for message in messages %}{{ message.role }}: {{ message.content }}"
            "{{ '" + after_answer + r"' if message.role == 'assistant' else '\n' }}{% endfor %}"
            "{{ 'assistant: ' if add_generation_prompt else '' }}"
        )

    def chat_text(self, messages: list[Message], add_generation_prompt: bool) -> str:
        template = _compiled(self.chat_template)
        return str(template.render(messages=messages, add_generation_prompt=add_generation_prompt))

    def encode(self, text: str) -> Array:
        try:
            return np.fromiter(map(self.tokens.__getitem__, text), np.int32, len(text))
        except KeyError as error:
            (character,) = error.args
            raise UsageError(
                f"{character!r} (U+{ord(character):04X}) is outside the vocabulary: the model knows only "
                f"the {self.size} characters of the text that it was first trained on"
            ) from None

    def decode(self, tokens: Iterable[int]) -> str:
        return "".join(self.characters[token] for token in tokens)


@cache
def _compiled(template: str) -> Any:
    from jinja2 import Template

    return Template(template)


def encode_in_pieces(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[Array]:
    """The tokens of the joined `pieces`, a part at a time, since a tokenizer needs 100s of bytes per character.

    A token may span two pieces, and a tokenizer may treat the start of a text specially. So the text is cut
    only where no token spans the cut, and each part is encoded together with the characters before it.
    """

    def tokens_after(before: str, text: str) -> Array:
        return tokenizer.encode(before + text)[len(tokenizer.encode(before)) if before else 0 :]

    before = waiting = ""
    for piece in pieces:
        waiting += piece
        if cut := _cut_between_tokens(tokenizer, waiting):
            yield tokens_after(before, waiting[:cut])
            before, waiting = waiting[cut - _OVERLAP : cut], waiting[cut:]
    yield tokens_after(before, waiting)


def _cut_between_tokens(tokenizer: Tokenizer, text: str) -> int | None:
    """The end of a word, near the end of `text`, whose tokens do not depend on what follows it."""
    for match in _END_OF_WORD.finditer(text, max(len(text) - 8 * _OVERLAP, _OVERLAP), len(text) - _OVERLAP):
        cut = match.start()
        alone = tokenizer.encode(text[cut - _OVERLAP : cut])
        if np.array_equal(alone, tokenizer.encode(text[cut - _OVERLAP : cut + _OVERLAP])[: len(alone)]):
            return cut
    return None

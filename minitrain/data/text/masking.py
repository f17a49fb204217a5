"""From a row to inputs and targets, such that the loss counts only the answers.

    tokens     2  +  2  =  4  END        the prompt "2+2=" and the completion "4"
    inputs     2  +  2  =  4
    targets    ·  ·  ·  4  END           · is −100, which the loss leaves out

The targets are shifted here, while the row is alone, so no target ever comes from another row.
"""

from typing import NamedTuple

import numpy as np

from minitrain.data.text.jsonl import Row, is_answer
from minitrain.data.text.tokenizing import Tokenizer
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.checks.tokens import IGNORED

Span = tuple[int, int]  # An answer's first character and the one after its last.


class Document(NamedTuple):
    """One row, as two int32 arrays of one length."""

    inputs: Array
    targets: Array


def document_of(row: Row, tokenizer: Tokenizer) -> Document:
    tokens, is_learned = tokens_of(row, tokenizer)
    if not is_learned[1:].any():
        raise UsageError("it has no token to learn, since a row's first token is only ever an input")
    return Document(tokens[:-1], np.where(is_learned, tokens, IGNORED)[1:])


def tokens_of(row: Row, tokenizer: Tokenizer) -> tuple[Array, Array]:
    """The row's tokens, and which of them belong to an answer."""
    text, answers = text_of(row, tokenizer)
    tokens = tokenizer.encode(text).astype(np.int32)

    def tokens_before(place: int) -> int:
        """A token that spans the place, like " Paris" after the prompt "Answer: ", is not before it."""
        if place == len(text):
            return len(tokens)
        prefix = tokenizer.encode(text[:place])[: len(tokens)]
        return int(np.cumprod(prefix == tokens[: len(prefix)]).sum())

    is_learned = np.zeros(len(tokens), bool)
    for start, end in answers:
        is_learned[tokens_before(start) : tokens_before(end)] = True
    if isinstance(row.completion, str):  # A chat template writes its own start and end tokens.
        first, last = tokenizer.start_token, tokenizer.end_token
        if first is not None and first not in tokens[:1]:
            tokens, is_learned = np.insert(tokens, 0, first), np.insert(is_learned, 0, False)
        if last is not None and last not in tokens[-1:]:
            tokens, is_learned = np.append(tokens, np.int32(last)), np.append(is_learned, True)
    return tokens, is_learned


def text_of(row: Row, tokenizer: Tokenizer) -> tuple[str, list[Span]]:
    """The whole text, and its answers. In a conversation, an answer is what the template adds for it."""
    if isinstance(row.prompt, str) and isinstance(row.completion, str):
        text = row.prompt + row.completion
        return text, [(len(row.prompt), len(text))]
    assert isinstance(row.prompt, list) and isinstance(row.completion, list)
    messages = row.prompt + row.completion
    text, answers = tokenizer.chat_text(messages, False), []
    for turn, message in enumerate(row.completion, len(row.prompt)):
        if is_answer(message):
            asked = tokenizer.chat_text(messages[:turn], True)
            answered = tokenizer.chat_text(messages[: turn + 1], False)
            if not (answered.startswith(asked) and text.startswith(answered)):
                raise UsageError(
                    f"the chat template rewrites earlier text around message {turn + 1}, so that answer cannot be "
                    'found. Give the text yourself, as "prompt" and "completion"'
                )
            answers.append((len(asked), len(answered)))
    return text, answers

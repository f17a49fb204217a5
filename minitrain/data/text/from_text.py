"""From files of text or of tokens to windows. `files` has the training set's, and then any test set's."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from minitrain.data.text.corpus import pieces_of
from minitrain.data.text.text_data import Text, largest_token
from minitrain.data.text.token_files import nanogpt_characters, open_tokens
from minitrain.data.text.tokenizing import Characters, Tokenizer, encode_in_pieces
from minitrain.data.text.windows import Tokens, split
from minitrain.errors import UsageError, naming
from minitrain.nn.arrays import Array

_BLOCK = 1 << 20  # Tokens that are looked at together.


def windows_of_text(
    files: list[list[Path]], context: int, vocabulary: int | None, tokenizer: Callable[[], Tokenizer] | None
) -> Text:
    characters = "" if tokenizer else "".join(sorted({c for some in files for c in _characters_in(some)}))
    with naming(_name(files[0])):
        opened = tokenizer() if tokenizer else Characters(characters)
    streams = []
    for some in files:
        tokens = io.BytesIO()  # It grows in place, where joining a list of arrays would hold them twice.
        dtype = np.min_scalar_type(len(characters)) if characters else np.dtype(np.int32)
        for part in tokens_of_text(some, opened):
            tokens.write(part.astype(dtype).data)
        if not tokens.tell():
            raise UsageError(f"{_name(some)} is empty: it holds no text")
        streams.append(np.frombuffer(tokens.getbuffer(), dtype))
    return _windows(files, streams, context, vocabulary, characters)


def windows_of_tokens(
    files: list[list[Path]],
    context: int,
    vocabulary: int | None,
    tokenizer: Callable[[], Tokenizer] | None,
    token_type: str | None,
) -> Text:
    for (path,) in files:
        if vocabulary and tokenizer:
            _require_the_same_characters(path, vocabulary, tokenizer)
    return _windows(files, [open_tokens(path, token_type) for (path,) in files], context, vocabulary, "")


def tokens_of_text(files: list[Path], tokenizer: Tokenizer) -> Iterator[Array]:
    if not isinstance(tokenizer, Characters):
        yield from encode_in_pieces(tokenizer, pieces_of(files))
        return
    for path in files:
        line = 1
        for piece in pieces_of([path]):
            try:
                yield tokenizer.encode(piece)
            except UsageError as error:
                unknown = next(i for i, character in enumerate(piece) if character not in tokenizer.tokens)
                line += piece.count("\n", 0, unknown)
                raise UsageError(f"{path}, line {line}: {error}") from error
            line += piece.count("\n")


def _characters_in(files: list[Path]) -> set[str]:
    characters: set[str] = set()
    for piece in pieces_of(files):
        characters.update(piece)
    return characters


def _require_the_same_characters(path: Path, vocabulary: int, tokenizer: Callable[[], Tokenizer]) -> None:
    """Tokens that number a text's characters mean nothing to a model that has other tokens."""
    if not (characters := nanogpt_characters(path)):
        return
    fits = vocabulary <= len(characters)
    with suppress(UsageError):  # A model that was trained on bare tokens has no tokenizer to ask.
        fits = fits and tokenizer().decode(range(vocabulary)) == characters[:vocabulary]
    if not fits:
        raise UsageError(
            f"{path} numbers the {len(characters)} characters in the meta.pkl beside it, but the model of "
            "--init-from has other tokens; give --data the text itself"
        )


def _windows(
    files: list[list[Path]], streams: Sequence[Tokens], context: int, vocabulary: int | None, characters: str
) -> Text:
    digest, largest = hashlib.sha256(characters.encode()), 0
    for some, tokens in zip(files, streams, strict=True):
        digest.update(f"{len(tokens)} tokens".encode())
        for start in range(0, len(tokens), _BLOCK):
            block = tokens[start : start + _BLOCK]
            largest = max(largest, largest_token(block, vocabulary, _name(some), start))
            digest.update(block.astype("<u4").tobytes())

    train, test = split(streams[0], streams[1] if len(streams) > 1 else None, context)
    for some, windows, purpose in zip(files, (train, test), ("train", "test"), strict=False):
        if not len(windows):
            raise UsageError(
                f"{_name(some)} is too short: it gives {len(windows.places)} tokens to {purpose} on, and one "
                f"window at --context {context} takes {context + 1}"
            )
    summary = (
        f"{len(train.places):,} training and {len(test.places):,} test tokens, "
        f"in {len(train):,} and {len(test):,} windows"
    )
    return Text(train, test, vocabulary or largest + 1, characters or None, digest.hexdigest(), summary)


def _name(files: list[Path]) -> str:
    return os.path.commonpath(files)

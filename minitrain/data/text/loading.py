"""From `--data` and `--test-data` to windows of tokens that a model is known to have."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from minitrain.data.text.files import read_corpus
from minitrain.data.text.windows import Characters, TokenFile, Tokenizer, Tokens, Windows, split
from minitrain.errors import UsageError, printable

_BLOCK = 1 << 20  # Tokens that are looked at together.
_LARGEST_VOCABULARY = 1 << 22  # Some ten times any published model's.


@dataclass(frozen=True)
class Text:
    train: Windows
    test: Windows
    vocabulary: int
    characters: str | None  # The tokenizer, if it was made from this text.
    fingerprint: str
    description: str
    source: str
    test_source: str | None


def load_text(
    source: str,
    test_source: str | None,
    context: int,
    vocabulary: int | None = None,
    tokenizer: Callable[[], Tokenizer] | None = None,
) -> Text:
    """A starting model brings its `vocabulary` and `tokenizer`. For a new one, the data decides on both."""
    other = None if test_source is None else read_corpus(test_source)
    corpus = read_corpus(source, without=other.source if other else None)
    held_out = corpus.test if other is None else other.content if other.test is None else other.test
    contents = [corpus.content] if held_out is None else [corpus.content, held_out]
    names = [
        str(content.path) if isinstance(content, TokenFile) else of.source
        for content, of in zip(contents, (corpus, other or corpus), strict=False)
    ]

    characters = _characters_of(contents) if tokenizer is None else ""
    tokenizer = tokenizer or partial(Characters, characters)
    rows = [_tokens(name, content, tokenizer) for name, content in zip(names, contents, strict=True)]
    digest = hashlib.sha256(characters.encode())
    largest = max(_scan(name, row, vocabulary, digest.update) for name, row in zip(names, rows, strict=True))

    train, test = split(rows[0], rows[1] if len(rows) > 1 else None, context)
    for name, windows, purpose in zip(names, (train, test), ("train", "test"), strict=False):
        _require_a_window(name, windows, purpose)
    vocabulary = vocabulary or largest + 1
    description = (
        f"{corpus.source}{' (bundled)' * (source == 'opticks')}: {len(train.places):,} training and "
        f"{len(test.places):,} test tokens{f' ({other.source})' if other else ''}, in {len(train):,} and "
        f"{len(test):,} windows; a vocabulary of {vocabulary:,}{' characters' * bool(characters)}"
    )
    return Text(
        train,
        test,
        vocabulary,
        characters or None,
        digest.hexdigest(),
        printable(description),
        corpus.source,
        other.source if other else None,
    )


def _characters_of(contents: list[str | TokenFile]) -> str:
    texts = [content for content in contents if isinstance(content, str)]
    if 0 < len(texts) < len(contents):
        raise UsageError("--data and --test-data must both be text, or both be tokens")
    return "".join(sorted(set().union(*texts)))


def _tokens(name: str, content: str | TokenFile, tokenizer: Callable[[], Tokenizer]) -> Tokens:
    try:
        return tokenizer().encode(content) if isinstance(content, str) else content
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from error


def _scan(name: str, tokens: Tokens, vocabulary: int | None, add_to_hash: Callable[[bytes], None]) -> int:
    """Check and hash the tokens a block at a time, and return the largest."""
    limit, largest = vocabulary or _LARGEST_VOCABULARY, 0
    add_to_hash(f"{len(tokens)} tokens".encode())
    for start in range(0, len(tokens), _BLOCK):
        block = tokens[start : start + _BLOCK]
        largest = max(largest, int(block.max()))
        if block.min() < 0 or largest >= limit:
            place = int(((block < 0) | (block >= limit)).argmax())
            raise UsageError(
                f"{name}: token {block[place]}, at position {start + place:,}, is outside the vocabulary, which "
                f"{'runs' if vocabulary else 'can run'} from 0 to {limit - 1}"
            )
        add_to_hash(block.astype("<u4").tobytes())
    return largest


def _require_a_window(name: str, windows: Windows, purpose: str) -> None:
    if not len(windows):
        raise UsageError(
            f"{name} is too short: it gives {len(windows.places)} tokens to {purpose} on, and one window at "
            f"--context {windows.length} takes {windows.length + 1}"
        )

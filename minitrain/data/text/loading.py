"""From `--data` and `--test-data` to windows of tokens that a model is known to have."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from minitrain.data.text.corpus import Corpus, Kind, as_version_0_1_read, find_corpus, kind_of
from minitrain.data.text.from_rows import windows_of_rows
from minitrain.data.text.from_text import windows_of_text, windows_of_tokens
from minitrain.data.text.text_data import Text
from minitrain.data.text.tokenizing import Tokenizer
from minitrain.errors import UsageError, printable


def load_text(
    source: str,
    test_source: str | None,
    context: int,
    vocabulary: int | None = None,
    tokenizer: Callable[[], Tokenizer] | None = None,
    *,
    pack: bool = False,
    token_type: str | None = None,
    resumed_fingerprint: str | None = None,
) -> Text:
    """A starting model brings its `vocabulary` and `tokenizer`. For a new one, the data decides on both."""
    other = None if test_source is None else find_corpus(test_source, alone=True)
    without = other.source if other else None

    def read(corpus: Corpus, kind: Kind | None = None) -> Text:
        files = [corpus.train, (other.test or other.train) if other else corpus.test]
        kind = kind or _kind_of_both(corpus, *files)
        if pack and kind != "JSON rows":
            raise UsageError(f"--pack is for the rows of a .jsonl file, but {corpus.source} holds {kind}")
        if token_type and kind != "tokens":
            raise UsageError(f"--token-type is for a file of tokens, but {corpus.source} holds {kind}")
        files = list(filter(None, files))
        if kind == "JSON rows":
            text = windows_of_rows(files, context, vocabulary, tokenizer, pack)
        elif kind == "tokens":
            text = windows_of_tokens(files, context, vocabulary, tokenizer, token_type)
        else:
            text = windows_of_text(files, context, vocabulary, tokenizer)
        description = _description(corpus, text, without)
        return replace(text, description=description, source=corpus.source, test_source=without)

    def as_resumed() -> Text | None:
        """A run of version 0.1 goes on with its data as that version read it."""
        with suppress(UsageError):
            if resumed_fingerprint:
                text = read(*as_version_0_1_read(source, without))
                return text if text.fingerprint == resumed_fingerprint else None
        return None

    try:
        text = read(find_corpus(source, alone=bool(other), without=without))
    except UsageError:
        if older := as_resumed():
            return older
        raise
    return text if text.fingerprint == resumed_fingerprint else as_resumed() or text


def _kind_of_both(corpus: Corpus, train: list[Path], test: list[Path]) -> Kind:
    if not train:
        raise UsageError(f"{corpus.source} holds a test set, {corpus.test[0].name}, but nothing to train on")
    kind = kind_of(train)
    if test and kind_of(test) != kind:
        raise UsageError(
            f"{train[0]} holds {kind} but {test[0]} holds {kind_of(test)}; the training and the test set must "
            "both be text, both be tokens, or both be rows"
        )
    return kind


def _description(corpus: Corpus, text: Text, test_source: str | None) -> str:
    parts = [
        f"{corpus.source}{' (bundled)' * (corpus.source == 'opticks')}: {text.description}",
        f"a vocabulary of {text.vocabulary:,}{' characters' * bool(text.characters)}",
    ]
    if test_source or corpus.test:
        parts.append(f"testing on {test_source or _names(corpus.test)}")
    if unused := corpus.unused + (corpus.test if test_source else []):
        parts.append(f"not used: {_names(unused)}")
    return printable("; ".join(parts))


def _names(files: list[Path]) -> str:
    more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
    return ", ".join(file.name for file in files[:3]) + more

"""From files of JSON rows to windows. `files` has the training set's, and then any test set's."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from minitrain.data.text.jsonl import Row, read_rows
from minitrain.data.text.masking import Document, document_of, text_of
from minitrain.data.text.packing import packed, padded
from minitrain.data.text.text_data import Text, largest_token
from minitrain.data.text.tokenizing import END, Characters, Tokenizer
from minitrain.errors import UsageError, naming
from minitrain.nn.arrays import Array
from minitrain.nn.checks.tokens import IGNORED


def windows_of_rows(
    files: list[list[Path]],
    context: int,
    vocabulary: int | None,
    tokenizer: Callable[[], Tokenizer] | None,
    pack: bool,
) -> Text:
    rows = [_rows_in(some) for some in files]
    everything = [row for some in rows for row in some]
    characters = "" if tokenizer else _characters_of(everything)
    opened = tokenizer() if tokenizer else Characters(characters)
    vocabulary = vocabulary or len(characters)

    documents = []
    for row in everything:
        with naming(row.where):
            document = document_of(row, opened)
        largest_token(np.append(document.inputs, max(document.targets[-1], 0)), vocabulary, row.where)
        documents.append(document)
    _require_room(everything, documents, context)

    held = _held_out(everything) if len(rows) == 1 else np.arange(len(everything)) >= len(rows[0])
    train, test = ([documents[i] for i in np.flatnonzero(chosen)] for chosen in (~held, held))
    windows = [(packed if pack else padded)(some, context) for some in (train, test)]

    digest = hashlib.sha256(f"{characters} {len(train)} rows".encode())
    for document in train + test:
        digest.update(f"{len(document.inputs)} tokens".encode() + np.array(document, "<i4").tobytes())
    places = sum(len(document.inputs) for document in train)
    learned = sum(int((document.targets != IGNORED).sum()) for document in train)
    summary = (
        f"{len(train):,} training and {len(test):,} test rows, in {len(windows[0]):,} and {len(windows[1]):,} "
        f"windows; {learned:,} of {places:,} training tokens are learned; "
        f"{1 - places / (len(windows[0]) * context):.0%} padding"
    )
    if unused := sorted({key for row in everything for key in row.unused_keys}):
        summary += f"; keys not used: {', '.join(unused[:8])}"
    return Text(windows[0], windows[1], vocabulary, characters or None, digest.hexdigest(), summary)


def _rows_in(files: list[Path]) -> list[Row]:
    if rows := [row for path in files for row in read_rows(path)]:
        return rows
    raise UsageError(f"{files[0]} is empty: it holds no rows")


def _characters_of(rows: list[Row]) -> str:
    characters, only_for_its_template = {END}, Characters(END)
    for row in rows:
        characters.update(text_of(row, only_for_its_template)[0])
    return "".join(sorted(characters))


def _require_room(rows: list[Row], documents: list[Document], context: int) -> None:
    """Cutting a row could drop its answer, or its question."""
    lengths = np.array([len(document.inputs) for document in documents])
    if len(overlong := np.flatnonzero(lengths > context)):
        others = f" {len(overlong):,} of the {len(rows):,} rows are too long." * (len(overlong) > 1)
        raise UsageError(
            f"{rows[overlong[0]].where}: the row takes {lengths[overlong[0]]:,} tokens, but --context is "
            f"{context}.{others} Shorten the rows, or give --context {lengths.max()}"
        )


def _held_out(rows: list[Row]) -> Array:
    """A tenth of the different rows, chosen by a hash of each: so from all over the file, and with its copies."""
    hashes = [hashlib.sha256(repr((row.prompt, row.completion)).encode()).digest() for row in rows]
    different = sorted(set(hashes))
    held = set(different[: len(different) // 10])
    return np.array([one in held for one in hashes])

"""Bring stored labels (numbers, one-hot rows or names) to int64 class numbers."""

import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitrain.data.images.readers.raw import Raw
from minitrain.errors import UsageError

MAX_CLASSES = 65_536


def standard_labels(splits: list[Raw], notes: list[str]) -> tuple[list[NDArray[np.int64]], list[str]]:
    """The labels of each split, and the name of each class. What was detected is added to `notes`."""
    origins = [raw.labels_origin or raw.origin for raw in splits]
    columns = [_one_column(raw, origin, notes) for raw, origin in zip(splits, origins, strict=True)]
    if any(column.dtype.kind == "U" for column in columns):
        columns = [np.array([_spelled(label) for label in column.tolist()]) for column in columns]
        if not _are_numerals(np.unique(np.concatenate(columns)).tolist()):
            return _number_names(columns, origins)
        columns = [column.astype(np.int64) for column in columns]
    labels = [_whole_numbers(column, origin) for column, origin in zip(columns, origins, strict=True)]
    count = max(int(column.max()) for column in labels) + 1
    names = splits[0].class_names
    if names and len(names) < count:
        raise UsageError(
            f"{origins[0]}: there is a label {count - 1}, but only {len(names)} classes are named"
        )
    return labels, names or [str(number) for number in range(count)]


def _one_column(raw: Raw, origin: str, notes: list[str]) -> NDArray[Any]:
    assert raw.labels is not None
    labels, count = np.atleast_1d(raw.labels), len(raw.images)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    if labels.dtype.kind not in "buifU":
        raise UsageError(f"{origin}: labels must be numbers or names, not {labels.dtype}")
    if labels.size == count == max(labels.shape):
        return labels.reshape(count)
    if len(labels) != count:
        raise UsageError(
            f"{origin}: the counts differ: {len(labels):,} labels for {count:,} images in {raw.origin}"
        )
    if labels.ndim != 2 or labels.dtype.kind == "U":
        raise UsageError(f"{origin}: expected one label per example, found the shape {labels.shape}")
    one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
    _refuse(~one_hot, labels, origin, "is not one-hot (a single 1 among zeros)")
    notes.append("one-hot labels")
    return np.asarray(labels.argmax(axis=1))


def _spelled(label: object) -> str:
    """A table's 3.0 is the folder 3, and macOS and Linux store an accented letter differently."""
    is_whole = isinstance(label, float) and label.is_integer()
    return f"{label:.0f}" if is_whole else unicodedata.normalize("NFC", str(label))


def _are_numerals(names: list[str]) -> bool:
    """Whether names such as those of class folders are just class numbers, each spelled one way."""
    if not all(name.isascii() and name.removeprefix("-").isdecimal() and len(name) < 10 for name in names):
        return False
    numbers = {int(name) for name in names}
    return len(numbers) == len(names) and max(numbers) < MAX_CLASSES


def _number_names(
    columns: list[NDArray[Any]], origins: list[str]
) -> tuple[list[NDArray[np.int64]], list[str]]:
    names = np.unique(columns[0])
    if len(names) > MAX_CLASSES:
        raise UsageError(f"{origins[0]}: has {len(names):,} classes, and the limit is {MAX_CLASSES:,}")
    spellings: dict[str, str] = {}
    for name in names.tolist():
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        if len(name) > 1 and spellings.setdefault(plain, name) != name:  # The letters A and a may be classes.
            raise UsageError(
                f"{origins[0]}: cannot tell whether {spellings[plain]!r} and {name!r} are one class; "
                "spell them alike, or rename one"
            )
    for column, origin in zip(columns, origins, strict=True):
        _refuse(~np.isin(column, names), column, origin, f"is not a class of {origins[0]}")
    return [np.searchsorted(names, column).astype(np.int64) for column in columns], names.tolist()


def _whole_numbers(labels: NDArray[Any], origin: str) -> NDArray[np.int64]:
    values = labels.astype(np.float64)
    _refuse(~np.isfinite(values), labels, origin, "is NaN or infinite")
    _refuse(values < 0, labels, origin, "is negative; classes are numbered from 0")
    _refuse(values != np.rint(values), labels, origin, "is not a whole number")
    _refuse(values >= MAX_CLASSES, labels, origin, f"is beyond the limit of {MAX_CLASSES:,} classes")
    return values.astype(np.int64)


def _refuse(wrong: NDArray[np.bool_], labels: NDArray[Any], origin: str, cause: str) -> None:
    if wrong.any():
        index = int(wrong.argmax())
        raise UsageError(
            f"{origin}: the label of example {index + 1}, {labels[index].tolist()!r:.60}, {cause}"
        )

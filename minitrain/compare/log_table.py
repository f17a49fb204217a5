"""A log's cells by column, kept as text until it is known which columns count.

A million rows must fit in memory. So rows arrive in batches, and a column keeps each batch as one string.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from minitrain.errors import UsageError
from minitrain.nn.arrays import Array

Batch = tuple[Sequence[int], dict[str, Sequence[str]]]  # Where each row stands, and the cells by column.
Record = tuple[int, dict[str, Any]]  # Where one row stands, and its values by column.
Item = TypeVar("Item")

_ROWS_PER_BATCH = 4096
_BETWEEN_CELLS = "\0"
_NO_VALUE = {
    spelling
    for word in ("", "na", "n/a", "#n/a", "none", "null", "-")
    for spelling in (word, word.upper(), word.title())
}


class LogTable:
    """`place` is what the rows' numbers count, such as "line". Only the columns that `is_wanted` keep their text."""

    def __init__(self, place: str, batches: Iterable[Batch], is_wanted: Callable[[str], bool]) -> None:
        self._place, self.length = place, 0
        self._numbers: list[Array] = []
        self._filled: dict[str, list[tuple[int, Array]]] = {}
        self._text: dict[str, list[tuple[int, str]]] = {}
        for numbers, columns in batches:
            for name, cells in _widened(columns).items():
                blank = np.fromiter(map(_NO_VALUE.__contains__, cells), bool)
                self._filled.setdefault(name, []).append((self.length, ~blank))
                if name in self._text or is_wanted(name):
                    text = _BETWEEN_CELLS.join(cells)
                    if text.count(_BETWEEN_CELLS) >= len(cells):
                        raise UsageError(f"its column {name!r} holds zero bytes, so the file is damaged")
                    self._text.setdefault(name, []).append((self.length, text))
            self._numbers.append(np.array(numbers))
            self.length += len(numbers)
        self.names = list(self._filled)

    def where(self, row: int) -> str:
        return f"{self._place} {np.concatenate(self._numbers)[row]}"

    def filled(self, name: str) -> Array:
        """For each row, whether it has a value in this column."""
        mask = np.zeros(self.length, bool)
        for start, piece in self._filled[name]:
            mask[start : start + len(piece)] = piece
        return mask

    def losses(self, name: str, rows: Array) -> Array:
        """Of the rows that this mask marks. NaN stands for all that is blank or not finite."""
        return self._parsed(
            name, rows, np.isfinite, lambda cell: math.nan if cell in _NO_VALUE else loss_in(cell)
        )

    def whole_numbers(self, name: str, rows: Array, unit: str) -> Array:
        def is_plain(values: Array) -> Array:  # Below 1000 it may have been written as 1.000.
            return np.asarray((values >= 1000) & (values < 2**53) & (values == np.floor(values)))

        return self._parsed(name, rows, is_plain, lambda cell: _whole(cell, unit)).astype(np.int64)

    def _parsed(
        self, name: str, rows: Array, is_plain: Callable[[Array], Array], parse: Callable[[str], float]
    ) -> Array:
        """`float` reads a batch at once, and `parse` each cell for which that gives no plain value."""
        values = np.full(self.length, math.nan)
        for start, text in self._text[name]:
            cells = text.split(_BETWEEN_CELLS)
            chosen = np.flatnonzero(rows[start : start + len(cells)])
            if len(chosen) < len(cells):
                cells = [cells[row] for row in chosen.tolist()]
            try:
                found = np.fromiter(map(float, cells), float)
            except ValueError:
                found = np.full(len(cells), math.nan)
            for index in np.flatnonzero(~is_plain(found)).tolist():
                try:
                    found[index] = parse(cells[index])
                except UsageError as error:
                    raise UsageError(f"{self.where(start + chosen[index])}: {error}") from None
            values[start + chosen] = found
        return np.asarray(values[rows])


def in_batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    rest = iter(items)
    while batch := list(islice(rest, _ROWS_PER_BATCH)):
        yield batch


def batches_of(records: Iterable[Record]) -> Iterator[Batch]:
    for batch in in_batches(records):
        rows = [_flat(values) for _, values in batch]
        names = {name: None for row in rows for name in row}
        yield [number for number, _ in batch], {name: [row.get(name, "") for row in rows] for name in names}


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """{"train": {"loss": 2}} has the column train/loss. JSON has no NaN, and writes null."""
    flat: dict[str, str] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}/")
        else:
            flat[prefix + name] = "nan" if value is None else str(value).strip()
    return flat


def _widened(columns: dict[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    """Some loggers give each metric a row, and name it in a cell."""
    key = next((key for key in ("key", "metric", "tag") if key in columns), None)
    if key is None or "value" not in columns:
        return columns
    pairs = list(zip(columns[key], columns["value"], strict=True))
    metrics = {name: [value if own == name else "" for own, value in pairs] for name in dict(pairs) if name}
    return {name: cells for name, cells in columns.items() if name not in (key, "value")} | metrics


def loss_in(cell: str) -> float:
    text = cell.replace("−", "-")
    if printed := re.fullmatch(r"(?:tensor|Array|array|np\.float\d+)\(([^,]*)(,.*)?\)", text):
        text = printed[1]  # A scalar that was logged without .item().
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        raise UsageError(f"the loss {cell[:40]!r} is not a number") from None
    return number if math.isfinite(number) else math.nan


def _whole(text: str, unit: str) -> int:
    """In a whole number, a mark before three digits separates thousands. But 1.000 may also be 1."""
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise UsageError(f"the {unit} {text!r} is ambiguous; write it as plain digits")
    if re.fullmatch(r"[1-9]\d{0,2}([, '’\xa0\u202f]\d{3})+", text):
        text = re.sub(r"\D", "", text)
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not (0 <= number < 2**53 and number.is_integer()):
        raise UsageError(f"the {unit} {text[:40]!r} is not a whole number from 0 up")
    return int(number)

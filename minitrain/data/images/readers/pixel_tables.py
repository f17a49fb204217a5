"""CSV files with one image per row."""

import itertools
import statistics
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitrain.data.images.readers.cells import number_in, rows_in
from minitrain.data.images.readers.columns import LABEL_NAMES, columns_of, label_comes_first
from minitrain.data.images.readers.formats import NOT_PIXELS
from minitrain.data.images.readers.pictures import is_picture
from minitrain.data.images.readers.raw import Raw
from minitrain.errors import UsageError

_MISSING = {"", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "?"}
_BYTES = {str(value): value for value in range(256)}
_MIN_COLUMNS = 4  # A 2 × 2 image.


def read_table(path: Path) -> Raw:
    rows = rows_in(path, _MIN_COLUMNS)
    head = list(itertools.islice(rows, 40))
    start, header = _start_of_data([cells for _, cells in head], path)
    width = len(header) if header else statistics.mode(len(cells) for _, cells in head[start:])
    columns = columns_of(header, [cells for _, cells in head[start:]], width, path)
    numeric = columns.pixels + columns.one_hot
    if len(numeric) < _MIN_COLUMNS:
        raise UsageError(f"{path}: {NOT_PIXELS}")
    examples, labels, last = [], {}, max(numeric)
    for line, cells in itertools.chain(head[start:], rows):
        if cells == header:  # Files joined with cat.
            continue
        if not last < len(cells) <= width:
            hint = "; is the file cut short?" if len(cells) < width else ""
            raise UsageError(f"{path}: line {line} has {len(cells)} cells where {width} are expected{hint}")
        examples.append(_numbers(cells, numeric, f"{path}: line {line}"))
        if columns.label is not None:
            labels[line] = cells[columns.label] if columns.label < len(cells) else ""
    if not examples:
        raise UsageError(f"{path}: has a header but no examples")
    values = np.stack(examples)

    raw = Raw(str(path), values[:, : len(columns.pixels)], notes=columns.notes)
    if titles := start - bool(header):
        raw.notes.append(f"{titles} title row(s) skipped")
    if columns.label is not None:
        raw.labels = labels_in(labels, path)
    elif columns.one_hot:
        raw.labels = values[:, len(columns.pixels) :]
    elif columns.label_at_an_end:
        first = label_comes_first(values, path)
        raw.images, raw.labels = (values[:, 1:], values[:, 0]) if first else (values[:, :-1], values[:, -1])
        raw.notes.append(f"label in the {'first' if first else 'last'} column")
    if columns.shape:
        raw.images, raw.shaped = raw.images.reshape(-1, *columns.shape, 1), True
    return raw


def _start_of_data(rows: list[list[str]], path: Path) -> tuple[int, list[str] | None]:
    """How many rows are titles or the header, and the header."""
    filled = [sum(map(bool, row)) for row in rows]
    width = max(filled, default=0)
    for index, row in enumerate(rows if width >= _MIN_COLUMNS else []):
        numbers = [value for value in map(number_in, row) if value is not None]
        mostly_numbers = len(numbers) > width / 2 or len(numbers) == filled[index] > 1
        if mostly_numbers and not _are_column_numbers(row, numbers, path):
            return index, None
        if mostly_numbers or filled[index] >= 0.75 * width:
            return index + 1, row
    raise UsageError(f"{path}: {NOT_PIXELS}")


def _are_column_numbers(row: list[str], numbers: list[float], path: Path) -> bool:
    """pandas names unnamed columns 0, 1, 2 and so on, which makes a header look like an example."""

    def counts_up(values: list[float]) -> bool:
        return len(values) >= _MIN_COLUMNS and values[0] in (0, 1) and bool((np.diff(values) == 1).all())

    if len(numbers) > 257:  # No pixel is that bright.
        return any(map(counts_up, (numbers, numbers[1:], numbers[:-1])))
    if counts_up(numbers) and len(numbers) == len(row):
        raise UsageError(
            f"{path}: cannot tell whether the row {row[0]}, {row[1]}, ... is a header or an example; "
            "start the file with a header such as label,pixel0,pixel1,..."
        )
    return counts_up(numbers)


def _numbers(cells: list[str], columns: list[int], origin: str) -> NDArray[Any]:
    chosen = itemgetter(*columns)(cells)
    with suppress(KeyError):  # Plain bytes are much quicker to look up than to parse.
        return np.frombuffer(bytes(itemgetter(*chosen)(_BYTES)), np.uint8)
    values = np.fromiter(map(number_in, chosen), np.float64)  # None becomes NaN.
    if not (usable := np.abs(values) < 1e38).all():
        column = columns[usable.argmin()]
        found = f"{cells[column][:40]!r} is not a finite number" if cells[column] else "the cell is empty"
        found = NOT_PIXELS if is_picture(cells[column]) else found
        raise UsageError(f"{origin}, column {column + 1}: {found}")
    return values.astype(np.float32)


def read_label_column(path: Path) -> NDArray[Any]:
    """A file of labels alone, one per line, perhaps under a header."""
    rows = list(rows_in(path, _MIN_COLUMNS))
    if not rows or any(len(cells) != 1 for _, cells in rows):
        raise UsageError(f"{path}: a file of labels must have exactly one column")
    if rows[0][1][0].lower() in LABEL_NAMES:
        del rows[0]
    labels = labels_in({line: cells[0] for line, cells in rows}, path)
    if labels is None:
        raise UsageError(f"{path}: holds no labels")
    return labels


def labels_in(cells: dict[int, str], path: Path) -> NDArray[Any] | None:
    """Numbers or names, from the cell of each line; None for a column that was left blank to be predicted."""
    texts = list(cells.values())
    values = {text: number_in(text) for text in set(texts)}
    if values.keys() <= {"", "?"}:
        return None

    def refuse(wrong: set[str], cause: str) -> None:
        if wrong:
            line = next(line for line, text in cells.items() if text in wrong)
            raise UsageError(f"{path}: line {line}: the label {cells[line][:40]!r} {cause}")

    refuse(values.keys() & _MISSING, "is missing or NaN")
    refuse({text for text in values if len(text) > 200 or "\x1b" in text}, "is too long or has colour codes")
    if texts.count(texts[-1]) == 1 and texts[-1].lower().rstrip(":") in ("total", "sum", "grand total"):
        refuse({texts[-1]}, "marks a row of totals; delete it")
    names = {text for text, value in values.items() if value is None}
    if not names:
        return np.array([values[text] for text in texts])
    # Digits beside letters are classes. A rare word among numbers is a typo or a row of totals.
    if len(names) < len(values) and (
        len(names) == 1 or sum(text in names for text in texts) < len(texts) / 10
    ):
        refuse(names, "is not a number, as the other labels are")
    return np.array(texts)

"""A table in a text file, as editors and spreadsheets save it: from bytes to lines, and from lines to cells."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence

from minitrain.errors import UsageError

Row = tuple[int, list[str]]  # A line's number, and its cells.

_SEPARATORS = "\t;|, "  # Commas may be decimal commas and spaces may be padding, so they come last.
_BLANK = '\x1a,;|"'


def lines_of(content: bytes) -> Iterator[str]:
    """One line at a time, ending in "\\n", without invisible marks or spaces at its end."""
    from charset_normalizer import from_bytes

    match = from_bytes(content, threshold=math.inf, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None:
        raise UsageError("not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    text = io.TextIOWrapper(io.BytesIO(content), match.encoding)
    return (line.replace("\ufeff", "").replace("\u200b", "").rstrip() + "\n" for line in text)


def separator_of(lines: Sequence[str], least_columns: int) -> str:
    """Judged by the last three of `lines` that are not blank, since the first ones may be titles."""
    sample = [line for line in lines if line.strip(_BLANK + "\n")][-3:]
    counts = {mark: max((line.count(mark) for line in sample), default=0) for mark in _SEPARATORS}
    enough = max(least_columns - 1, counts[","] // 2)
    return next((mark for mark, count in counts.items() if count >= enough), ",")


def rows_of(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """The rows that are not blank, without empty cells at their ends."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            while cells and not cells[-1].strip(_BLANK):
                cells.pop()
            if cells:
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"line {number}: a quotation mark is misplaced or never closed") from error

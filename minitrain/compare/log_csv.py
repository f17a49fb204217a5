"""A log that is a text table: where its header is, and its rows in batches."""

import re
import string
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, repeat, zip_longest

from minitrain.compare.log_columns import loss_candidates, names_a_position, names_without_header
from minitrain.compare.log_table import Batch, in_batches
from minitrain.errors import UsageError
from minitrain.text_table import Row, rows_of, separator_of

# Comments, code fences, and Excel's hint.
_REMARK = re.compile(r"\s*(#(?![,;\t]|N/A|[A-Z/0]+[!?])|//|```|sep=.$)")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|-?(nan|inf|infinity)", re.IGNORECASE)
_PANDAS_HEADERS = {("0",): ["loss"], ("", "0"): ["", "loss"], ("", "0", "1"): ["", "step", "loss"]}
_PLAIN = string.ascii_letters + string.digits + ".+-:_\n"


def without_remarks(lines: Iterable[str]) -> Iterator[str]:
    """Remarks become blank, so that lines keep their numbers. pandas writes a lone missing value as ""."""
    return ("\n" if _REMARK.match(line) else "NA\n" if line == '""\n' else line for line in lines)


def csv_batches(head: list[str], rest: Iterator[str], column: str | None) -> Iterator[Batch] | None:
    """The header is looked for in `head`, the first lines. None if they are no table of losses."""
    plain = list(without_remarks(head))
    last = [line for line in plain if line.strip('\x1a,;|"\n')][-1:]  # It is surely data.
    for separator in dict.fromkeys((separator_of(last, least_columns=2), " ")):
        rows: list[Row] = []
        with suppress(UsageError):  # `head` may end inside a quoted cell.
            rows.extend(rows_of(plain, separator))
        if found := _header(rows, head, separator, column):
            header, skipped = found
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise UsageError(f"it has two columns named {twice[0]!r}")
            return _batches(header, chain(head[skipped:], rest), separator, skipped)
    return None


def _header(
    rows: list[Row], head: list[str], separator: str, column: str | None
) -> tuple[list[str], int] | None:
    """The columns' names, and how many lines stand above the data."""
    numeric = [[bool(_NUMBER.fullmatch(cell)) for cell in cells] for _, cells in rows]
    start = next((i for i, row in enumerate(numeric) if any(row[:2])), None)
    if start is None:
        start = next((i for i, row in enumerate(numeric) if any(row)), len(rows))
    # The header is the last line above the data that names a loss; any before it are titles.
    for index in reversed(range(start)):
        names = rows[index][1]
        if loss_candidates(names, column) and (len(names) > 1 or len(rows[-1][1]) == 1):
            return (names, rows[index + 1][0] - 1) if index + 1 < len(rows) else None
    if start or not rows:
        return None
    number, first = rows[0]
    if tuple(first) in _PANDAS_HEADERS:
        return _PANDAS_HEADERS[tuple(first)], number
    if first == ["0", "1"]:
        raise UsageError(f"line {number} may be pandas' header or a step; start the file with step,loss")
    if not all(map(_NUMBER.fullmatch, first)):
        return None
    for remark in reversed(head[: number - 1]):  # np.savetxt puts the header behind a #.
        between = r"[,\s]+" if separator == " " else re.escape(separator)
        names = [name.strip() for name in re.split(between, remark.strip("# \n" + separator))]
        is_header = any(map(names_a_position, names)) or (separator != " " and loss_candidates(names, None))
        if is_header and len(names) == len(first):
            return names, number - 1
    return names_without_header(f"line {number}", first), number - 1


def _batches(header: list[str], lines: Iterator[str], separator: str, skipped: int) -> Iterator[Batch]:
    for batch in in_batches(lines):
        if not (cells := _plain_cells(batch, header, separator)):
            # A quoted cell may go on in the next batch, so from here on the lines are read as one stream.
            rows = rows_of(chain(repeat("\n", skipped), without_remarks(chain(batch, lines))), separator)
            yield from (_by_column(header, some) for some in in_batches(r for r in rows if r[1] != header))
            return
        numbers = range(skipped + 1, skipped + 1 + len(batch))
        yield numbers, {name: cells[index :: len(header)] for index, name in enumerate(header)}
        skipped += len(batch)


def _plain_cells(lines: list[str], header: list[str], separator: str) -> list[str] | None:
    """Full rows of bare words and numbers are split all at once, several times as fast as row by row."""
    text, between = "".join(lines), len(header) - 1
    if text.count('"') == 2 * len(header) * len(lines):  # Weights & Biases quotes every cell.
        text = text.replace('"', "")
    if separator == " " or text.encode().translate(None, (_PLAIN + separator).encode()):
        return None
    if any(f"\n{odd}\n" in f"\n{text}" for odd in (separator * between, separator.join(header))):
        return None
    if set(map(str.count, lines, repeat(separator))) != {between}:
        return None
    return text[:-1].replace("\n", separator).split(separator)


def _by_column(header: list[str], rows: list[Row]) -> Batch:
    columns = list(zip_longest(header, *(cells for _, cells in rows), fillvalue=""))
    if len(columns) > len(header):
        number = next(number for number, cells in rows if len(cells) > len(header))
        raise UsageError(
            f"line {number} has more cells than the header; if these are printed lines, give --pattern"
        )
    return [number for number, _ in rows], {column[0]: column[1:] for column in columns}

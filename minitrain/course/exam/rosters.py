"""Read an instructor's roster or answer sheet, as a spreadsheet, Canvas or Moodle saves it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from minitrain.errors import UsageError, naming
from minitrain.text_table import lines_of, rows_of, separator_of

# Canvas's gradebook has "ID" and "Student"; Moodle's grading worksheet has "Identifier" and "Full name".
_IDS, _NAMES = ("id", "identifier", "student id", "id number"), ("name", "student", "full name")
_CANVAS_ROWS = ("", "points possible")  # Its gradebook has such rows under the header.


@dataclass(frozen=True)
class Candidate:
    id: str
    name: str


def read_table(path: Path, wanted: Sequence[str]) -> tuple[list[str], list[tuple[int, dict[str, str]]]]:
    """The columns' names in lower case, and each row's line and cells. The header has one of the `wanted` names."""
    with naming(path):
        lines = list(lines_of(path.read_bytes()))
        for separator in dict.fromkeys([separator_of(lines, 2).replace(" ", ","), ",", ";", "\t"]):
            start = next((n for n, line in enumerate(lines) if {*_names(line, separator)} & {*wanted}), None)
            if start is not None:
                break
        else:
            raise UsageError(f"no line names a column {wanted[0]!r}")
        header = _names(lines[start], separator)
        below = ["\n"] * (start + 1) + lines[start + 1 :]
        rows = [row for row in rows_of(below, separator) if any(map(str.isalnum, "".join(row[1])))]
        if twice := [
            name for name in header if header.count(name) > 1 and (name in wanted or name[1:].isdigit())
        ]:
            raise UsageError(f"two columns are called {twice[0]!r}")
        if long := [number for number, cells in rows if len(cells) > len(header)]:
            raise UsageError(
                f"line {long[0]} has more cells than the header; put a cell with {separator!r} in quotes"
            )
    return header, [(number, dict(zip(header, cells, strict=False))) for number, cells in rows]


def read_roster(path: Path, id_column: str | None = None) -> list[Candidate]:
    wanted = _names(id_column, "\t") if id_column else _IDS
    header, rows = read_table(path, wanted)
    column = next(name for name in wanted if name in header)
    roster: dict[str, Candidate] = {}
    for number, row in rows:
        parts = [row.get(part, "") for part in ("first name", "last name")]
        name = " ".join(next((row[key] for key in _NAMES if row.get(key)), " ".join(parts)).split())
        if not (identifier := row.get(column, "")):
            if name.lower() in _CANVAS_ROWS and "sis login id" in header:
                continue
            raise UsageError(
                f"{path}: line {number} has no {column}; fill it in, or name another --id-column"
            )
        if identifier.lower() == column or re.fullmatch(r"\d+[.,]\d*(e\+?\d+)?", identifier, re.IGNORECASE):
            raise UsageError(f"{path}: line {number} has {identifier!r} for an id; save the ids as text")
        if identifier.lower() in roster:
            raise UsageError(f"{path}: line {number} repeats the id {identifier!r}")
        roster[identifier.lower()] = Candidate(identifier, name)
    if not roster:
        raise UsageError(f"{path} lists no student")
    return list(roster.values())


def _names(line: str, separator: str) -> list[str]:
    try:
        cells = next(rows_of([line], separator), (0, []))[1]
    except UsageError:
        return []
    return [" ".join(cell.lower().replace("_", " ").split()) for cell in cells]

"""A logger's file as rows of named values. Each format is read by its own library."""

import csv
import fileinput
import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from minitrain.compare.log_columns import loss_candidates, names_a_position
from minitrain.errors import UsageError, import_extra

Row = tuple[str, dict[str, Any]]  # Where it stands, such as "line 3", and its values by column.
Line = tuple[int, list[str]]  # A line's number, and its cells.

EVENT_FILES = "*tfevents*"
_TABLES = {".csv", ".tsv", ".json", ".jsonl"}
# Comments, code fences, and Excel's hint.
_REMARK = re.compile(r"\s*(#(?![,;\t]|N/A|[A-Z/0]+[!?])|//|```|sep=.$)")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|-?(nan|inf|infinity)", re.IGNORECASE)
_JSON = re.compile(r"\s*(\{|\[(?!.*\] *\w)\s*([-\d{\[]|NaN|null))")  # Not a printed "[12:00] step 1".
_PANDAS_HEADERS = {("0",): ["loss"], ("", "0"): ["", "loss"], ("", "0", "1"): ["", "step", "loss"]}
_NO_TABLE = (
    "it is no log of losses: a table needs a header like step,loss, or a column given by --column. For printed "
    r"lines such as 'step 7 | loss 2.31', give --pattern 'step +(?P<step>\d+).*?loss:? +(?P<loss>[^\s,]+)', "
    r"and for '7 train 2.31', --pattern '(?P<step>\d+) train (?P<loss>\S+)'"
)


def read_rows(path: Path, column: str | None, pattern: re.Pattern[str] | None) -> list[Row]:
    if path.is_dir() or path.match(EVENT_FILES):
        return _event_rows(sorted(path.glob(EVENT_FILES)) if path.is_dir() else [path])
    if path.suffix.lower() in (".npy", ".npz"):
        return _numpy_rows(path)
    with fileinput.hook_compressed(path, "rb") as file:
        content = file.read()
    lines = content.decode(json.detect_encoding(content), "replace").splitlines()
    if pattern and path.suffix.lower() not in _TABLES and (rows := _printed_rows(lines, pattern)):
        return rows
    plain = ["" if _REMARK.match(line) else line for line in lines]
    if _JSON.match(text := "\n".join(plain)):
        return _json_rows(text)
    if rows := _csv_rows(plain, lines, column):
        return rows
    raise UsageError(f"no line matches --pattern, and {_NO_TABLE}" if pattern else _NO_TABLE)


def _event_rows(files: list[Path]) -> list[Row]:
    loader = import_extra(
        "tensorboard.backend.event_processing.event_file_loader", "reading TensorBoard's files"
    )
    array_of = import_extra("tensorboard.util.tensor_util", "reading TensorBoard's files").make_ndarray
    return [
        (
            f"step {event.step}",
            {"wall time": event.wall_time, "step": event.step, value.tag: array_of(value.tensor).item()},
        )
        for file in files
        for event in loader.EventFileLoader(str(file.resolve())).Load()
        for value in event.summary.value
        if value.metadata.plugin_data.plugin_name == "scalars" or not value.tensor.tensor_shape.dim
    ]


def _numpy_rows(path: Path) -> list[Row]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            if isinstance(loaded, Mapping):
                return _rows_of_columns({name: np.atleast_1d(loaded[name]).tolist() for name in loaded})
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"it is not a NumPy file of plain numbers ({error})") from None
    if loaded.dtype.names:
        return _rows_of_columns({name: loaded[name].ravel().tolist() for name in loaded.dtype.names})
    return _rows_of_items(np.atleast_1d(loaded).tolist())


def _printed_rows(lines: list[str], pattern: re.Pattern[str]) -> list[Row]:
    matches = [
        (f"line {number}", match) for number, line in enumerate(lines, 1) if (match := pattern.search(line))
    ]
    return [(where, match.groupdict("") or _unnamed(where, match.groups(""))) for where, match in matches]


def _json_rows(text: str) -> list[Row]:
    """One object a line, or one document: a list, a dict of lists, or the state of Hugging Face's Trainer."""
    if re.match(r"\s*\{.*\}\s*\n\s*[^\s,}]", text):
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        return [(f"line {number}", _parsed(number, line, dict)) for number, line in lines]
    whole = _parsed(1, text, object)
    if not isinstance(whole, dict) or "log_history" in whole:
        return _rows_of_items(whole["log_history"] if isinstance(whole, dict) else whole)
    # pandas writes each column as an object, by row number.
    columns = {name: [*v.values()] if isinstance(v, dict) else v for name, v in whole.items()}
    lists = {name: values for name, values in columns.items() if isinstance(values, list)}
    return (
        _rows_of_columns(lists) if lists and not isinstance(whole.get("step"), int) else [("line 1", whole)]
    )


def _parsed(number: int, text: str, kind: type) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"line {number} does not start valid JSON or JSON Lines ({error})") from None
    if not isinstance(value, kind):
        raise UsageError(f'line {number} must be an object like {{"step": 1, "loss": 2.3}}')
    return value


def _rows_of_columns(columns: dict[str, list[Any]]) -> list[Row]:
    items = zip_longest(*columns.values(), fillvalue="(its list is too short)")
    return _rows_of_items([dict(zip(columns, item, strict=True)) for item in items])


def _rows_of_items(items: Any) -> list[Row]:
    named = [
        (f"item {number}", item) for number, item in enumerate(items if isinstance(items, list) else [], 1)
    ]
    return [
        (
            where,
            item if isinstance(item, dict) else _unnamed(where, item if isinstance(item, list) else [item]),
        )
        for where, item in named
    ]


def _unnamed(where: str, values: Iterable[Any]) -> dict[str, Any]:
    """Values without a header. Three are known by a date in front: MLflow's in ms, and TensorBoard's in s."""
    values = list(values)
    names = ["step", "loss"][-len(values) :]
    if len(values) == 3 and (date := re.fullmatch(r"\d{10}(\d{3}|\.\d+)?", str(values[0]))):
        names = (
            ["wall time", "value", "step"] if (date[1] or ".").isdigit() else ["wall time", "step", "value"]
        )
    if len(names) != len(values):
        raise UsageError(
            f"{where} has {len(values)} values and no names; expected a loss, or a step and a loss"
        )
    return dict(zip(names, values, strict=True))


def _csv_rows(plain: list[str], lines: list[str], column: str | None) -> list[Row]:
    """`plain` is `lines` with the remarks blanked. There are no rows if it is no table."""
    tables = {mark: _cells(plain, mark) for mark in "\t;|, "}
    # The last line is surely data. A comma may be a decimal comma, so the other marks are tried first.
    for mark in [mark for mark, table in tables.items() if table and len(table[-1][1]) > 1] or ["\t"]:
        table = tables[mark]
        numeric = [[bool(_NUMBER.fullmatch(cell)) for cell in cells] for _, cells in table]
        start = next((i for i, row in enumerate(numeric) if any(row[:2])), None)
        if start is None:
            start = next((i for i, row in enumerate(numeric) if any(row)), len(table))
        # The header is the last line above the data that names a loss; any before it are titles.
        for index in reversed(range(start)):
            header = table[index][1]
            if loss_candidates(header, column) and (len(header) > 1 or len(table[-1][1]) == 1):
                return _by_column(header, [row for row in table[index + 1 :] if row[1] != header])
        if start == 0 < len(table) and (rows := _rows_without_header(table, lines[: table[0][0] - 1], mark)):
            return rows
    return []


def _rows_without_header(table: list[Line], above: list[str], mark: str) -> list[Row]:
    number, first = table[0]
    first = first[:-1] if len(first) > 1 and not first[-1] else first  # A separator may end the line.
    if tuple(first) in _PANDAS_HEADERS:
        return _by_column(_PANDAS_HEADERS[tuple(first)], table[1:])
    if first == ["0", "1"]:
        raise UsageError(f"line {number} may be pandas' header or a step; start the file with step,loss")
    if not all(map(_NUMBER.fullmatch, first)):
        return []
    for remark in reversed(above):  # np.savetxt puts the header behind a #.
        names = [
            name.strip()
            for name in re.split(r"[,\s]+" if mark == " " else re.escape(mark), remark.strip("# " + mark))
        ]
        is_header = any(map(names_a_position, names)) or (mark != " " and loss_candidates(names, None))
        if is_header and len(names) == len(first):
            return _by_column(names, table)
    return _by_column(list(_unnamed(f"line {number}", first)), table)


def _cells(lines: list[str], mark: str) -> list[Line]:
    reader = csv.reader(
        (line.strip() if mark == " " else line for line in lines), delimiter=mark, skipinitialspace=True
    )
    try:
        table = [
            (reader.line_num, [cell.strip().strip("\ufeff\u200b\x1a") for cell in cells]) for cells in reader
        ]
    except csv.Error:
        return []
    # pandas writes a missing value that is alone in its row as "".
    return [(n, cells) for n, cells in table if "".join(cells).strip(',;|"\t ') or lines[n - 1] == '""']


def _by_column(header: list[str], body: list[Line]) -> list[Row]:
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UsageError(f"it has two columns named {twice[0]!r}")
    width = max(index + 1 for index, name in enumerate(header) if name)
    for number, cells in body:
        if any(cells[width:]):
            raise UsageError(
                f"line {number} has more cells than the header; if these are printed lines, give --pattern"
            )
    return [(f"line {number}", dict(zip(header, cells, strict=False))) for number, cells in body]

"""A logger's file as a table. Each format is read by its own library."""

import fileinput
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from minitrain.compare.log_columns import names_without_header
from minitrain.compare.log_csv import csv_batches, without_remarks
from minitrain.compare.log_table import Batch, Record, batches_of
from minitrain.errors import UsageError, import_extra
from minitrain.text_table import lines_of

EVENT_FILES = "*tfevents*"
_TABLES = {".csv", ".tsv", ".json", ".jsonl"}
_HEAD_ROWS = 200  # The format and the header are known from so many.
_JSON = re.compile(r"\s*(\{|\[(?!.*\] *\w)\s*([-\d{\[]|NaN|null))")  # Not a printed "[12:00] step 1".
_JSON_LINES = re.compile(r"\s*\{.*\}\s*\n\s*[^\s,}]")
_NO_TABLE = (
    "it is no log of losses: a table needs a header like step,loss, or a column given by --column. For printed "
    r"lines such as 'step 7 | loss 2.31', give --pattern 'step +(?P<step>\d+).*?loss:? +(?P<loss>[^\s,]+)', "
    r"and for '7 train 2.31', --pattern '(?P<step>\d+) train (?P<loss>\S+)'"
)


@dataclass(frozen=True)
class Rows:
    place: str  # What the rows' numbers count: "line", "item" or "step".
    batches: Iterator[Batch]
    is_csv: bool = False


def read_rows(path: Path, column: str | None, pattern: re.Pattern[str] | None) -> Rows:
    if path.is_dir() or path.match(EVENT_FILES):
        return Rows("step", batches_of(_events(sorted(path.glob(EVENT_FILES)) if path.is_dir() else [path])))
    if path.suffix.lower() in (".npy", ".npz"):
        return Rows("item", batches_of(_numpy_items(path)))
    with fileinput.hook_compressed(path, "rb") as file:
        content = file.read()
    if pattern and path.suffix.lower() not in _TABLES and any(_printed_lines(content, pattern)):
        return Rows("line", batches_of(_printed_lines(content, pattern)))
    lines = lines_of(content)
    head = _head(lines)
    if _JSON.match(start := "".join(without_remarks(head))):
        plain = without_remarks(chain(head, lines))
        if _JSON_LINES.match(start):
            return Rows("line", batches_of(_json_lines(plain)))
        return Rows("item", batches_of(_json_items(_parsed(1, "".join(plain)))))
    if batches := csv_batches(head, lines, column):
        return Rows("line", batches, is_csv=True)
    raise UsageError(f"no line matches --pattern, and {_NO_TABLE}" if pattern else _NO_TABLE)


def _head(lines: Iterator[str]) -> list[str]:
    head, rows = [], 0
    while rows < _HEAD_ROWS and (line := next(lines, "")):
        head.append(line)
        rows += next(without_remarks([line])) != "\n"
    return head


def _events(files: list[Path]) -> Iterator[Record]:
    loader = import_extra(
        "tensorboard.backend.event_processing.event_file_loader", "reading TensorBoard's files"
    )
    array_of = import_extra("tensorboard.util.tensor_util", "reading TensorBoard's files").make_ndarray
    row: dict[str, Any] = {}  # Each scalar is an event, and those of one step make a row.
    for event in (event for file in files for event in loader.EventFileLoader(str(file.resolve())).Load()):
        for value in event.summary.value:
            if value.metadata.plugin_data.plugin_name == "scalars" or not value.tensor.tensor_shape.dim:
                if row and (row["step"] != event.step or value.tag in row):
                    yield row["step"], row
                    row = {}
                row |= {"wall time": event.wall_time, value.tag: array_of(value.tensor).item()}
                row["step"] = event.step
    if row:
        yield row["step"], row


def _numpy_items(path: Path) -> Iterator[Record]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            if isinstance(loaded, Mapping):
                return _items_of_columns({name: np.atleast_1d(loaded[name]).tolist() for name in loaded})
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"it is not a NumPy file of plain numbers ({error})") from None
    if loaded.dtype.names:
        return _items_of_columns({name: loaded[name].ravel().tolist() for name in loaded.dtype.names})
    return _items(np.atleast_1d(loaded).tolist())


def _printed_lines(content: bytes, pattern: re.Pattern[str]) -> Iterator[Record]:
    for number, line in enumerate(lines_of(content), 1):
        if match := pattern.search(line[:-1]):
            yield number, match.groupdict("") or _named(f"line {number}", match.groups(""))


def _json_lines(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            if not isinstance(value := _parsed(number, line), dict):
                raise UsageError(f'line {number} must be an object like {{"step": 1, "loss": 2.3}}')
            yield number, value


def _json_items(document: Any) -> Iterator[Record]:
    """A list, a dict of lists, or the state of Hugging Face's Trainer."""
    if isinstance(document, dict) and "log_history" in document:
        document = document["log_history"]
    if not isinstance(document, dict):
        return _items(document if isinstance(document, list) else [])
    if isinstance(document.get("step"), int):
        return _items([document])
    columns = {}
    for name, values in document.items():
        if isinstance(values, dict):  # pandas writes each column as an object, by row number.
            if inner := [key for key, value in values.items() if isinstance(value, dict | list)]:
                raise UsageError(
                    f"its values are nested, as under {name!r} and then {inner[0]!r}; write them as "
                    '{"step": [1, 2], "loss": [2.3, 2.1]}'
                )
            values = list(values.values())
        if isinstance(values, list):
            columns[name] = values
    return _items_of_columns(columns) if columns else _items([document])


def _parsed(number: int, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"line {number} does not start valid JSON or JSON Lines ({error})") from None


def _items_of_columns(columns: dict[str, list[Any]]) -> Iterator[Record]:
    rows = zip_longest(*columns.values(), fillvalue="(its list is too short)")
    return _items(dict(zip(columns, row, strict=True)) for row in rows)


def _items(items: Iterable[Any]) -> Iterator[Record]:
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            item = _named(f"item {number}", item if isinstance(item, list) else [item])
        yield number, item


def _named(where: str, values: Any) -> dict[str, Any]:
    return dict(zip(names_without_header(where, values), values, strict=True))

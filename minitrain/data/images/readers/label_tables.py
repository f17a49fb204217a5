"""Tables that label image files, such as a train.csv of `id,label` beside a flat folder train/."""

import os
from pathlib import Path

from minitrain.data.images.readers.cells import number_in, rows_in
from minitrain.data.images.readers.columns import LABEL_NAMES, ROW_NAMES, pattern_of
from minitrain.data.images.readers.pixel_tables import labels_in
from minitrain.data.images.readers.raw import ROLES, Raw
from minitrain.data.split_names import SPLITS, is_hidden, meaning, words
from minitrain.errors import UsageError

_MAX_COLUMNS = 64


def tables_near(folder: Path, split: str | None) -> list[Path]:
    """Those in the folder, and those beside it for its split, since train/ and test/ may both have a 1.png."""
    anyones = split is None and meaning(folder.name, ROLES) == "images"
    beside = [
        p for p in folder.parent.glob("*.*") if anyones or (meaning(p.name, SPLITS) or "train") == split
    ]
    return [
        path
        for path in sorted([*folder.glob("*.*"), *beside])
        if path.suffix.lower() in (".csv", ".tsv", ".txt") and not is_hidden(path.name)
        if "submission" not in words(path.name)  # Kaggle's sample_submission.csv has made-up labels.
    ]


def label(raw: Raw, paths: list[str], tables: list[Path]) -> None:
    """Give the pictures the labels of the table that names them, or else note why not: prediction needs none."""
    for table in tables:
        try:
            cells = _label_cells(table, paths)
            labels = labels_in(cells, table)
        except UsageError as error:
            raw.why_unlabelled = str(error)
            continue
        if labels is not None and raw.labels is not None and labels.tolist() != raw.labels.tolist():
            raw.labels, raw.why_unlabelled = None, f"{raw.labels_origin} and {table} disagree; move one away"
            return
        if labels is not None:
            raw.labels, raw.labels_origin = labels, str(table)
            raw.notes.append(f"labels from {table.name}")


def _label_cells(table: Path, paths: list[str]) -> dict[int, str]:
    """The line and the label of each picture in turn; nothing if the table is about something else."""
    rows = {line: cells[:_MAX_COLUMNS] for line, cells in rows_in(table, least_columns=2)}
    names = [os.path.basename(path) for path in paths]
    index_of = {key: index for index, name in enumerate(names) for key in (Path(name).stem, name)}
    columns: dict[int, dict[int, list[int]]] = {}  # For each column, the lines that name each picture.
    for line, cells in rows.items():
        for column, cell in enumerate(cells):
            *folders, name = cell.replace("\\", "/").split("/")
            if name in index_of and folders[-1:] in ([], ["."], [Path(paths[index_of[name]]).parent.name]):
                columns.setdefault(column, {}).setdefault(index_of[name], []).append(line)
    if not columns:
        return {}
    files = max(columns, key=lambda column: len(columns[column]))
    lines = columns[files]
    if any(len(other) == len(lines) and other != lines for other in columns.values()):
        raise UsageError(f"{table}: cannot tell which column names the image files; add their suffixes")
    for index, path in enumerate(paths):
        if (count := len(lines.get(index, []))) != 1:
            raise UsageError(f"{table}: has {count} rows for {path}, where one is expected")
    start = min(line for line, *_ in lines.values())
    column = _label_column(table, [cells for line, cells in rows.items() if line < start], rows[start], files)
    return {line: "".join(rows[line][column : column + 1]) for _, (line,) in sorted(lines.items())}


def _label_column(table: Path, above: list[list[str]], row: list[str], files: int) -> int:
    """The one that is called so, or else the only other one, or else the only one with words."""
    header = next(([*map(pattern_of, cells)] for cells in reversed(above) if len(cells) >= len(row)), [])
    others = [i for i in range(len(row)) if i != files and not (header and header[i] in ROW_NAMES)]
    named = [i for i, name in enumerate(header) if name in LABEL_NAMES]
    worded = [] if header else [i for i in others if number_in(row[i]) is None]
    for candidates in ([i for i in named if header[i] == "label"], named, others, worded):
        if len(candidates) == 1:
            return candidates[0]
    raise UsageError(f"{table}: cannot tell which column is the label; add a header that calls it label")

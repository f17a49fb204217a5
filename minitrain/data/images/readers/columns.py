"""Which columns of a table are pixels, and which is the label."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitrain.data.images.pixels import is_flat_image
from minitrain.data.images.readers.cells import number_in
from minitrain.errors import UsageError

LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category", "classid", "classname"}
ROW_NAMES = {"", "unnamed#", "id", "index", "idx", "row", "rowid", "imageid", "file", "filename", "path"}
_REMARKS = {"comment", "comments", "note", "notes", "remark", "remarks"}
_NAME_IT = "add a header that calls it label"


@dataclass
class Columns:
    """Indices into a row. With `label_at_an_end`, the first or the last of `pixels` is really the label."""

    pixels: list[int]
    label: int | None = None
    one_hot: list[int] = field(default_factory=list)
    label_at_an_end: bool = False
    shape: tuple[int, int] | None = None
    notes: list[str] = field(default_factory=list)


def pattern_of(name: str) -> str:
    """`Pixel 17` and `pixel_3` are both pixel#."""
    return re.sub(r"\d+", "#", re.sub(r"[\W_]+", "", name.lower()))


def columns_of(header: list[str] | None, rows: list[list[str]], width: int, path: Path) -> Columns:
    """From the header and the first few rows."""
    if header:
        columns = _from_header(header, path)
    else:
        used = [i for i in range(width) if any(row[i] for row in rows if i < len(row))]
        columns = Columns(used, notes=["no header"])
    count = len(columns.pixels)
    if columns.label is None and not columns.one_hot and not columns.shape and is_flat_image(count - 1):
        if is_flat_image(count) and header:
            return columns
        if is_flat_image(count) and count > 4:
            raise UsageError(f"{path}: cannot tell whether one of its {count} columns is a label; {_NAME_IT}")
        columns.label_at_an_end = count > 4
        for end, word in ((0, "first"), (-1, "last")):
            index = columns.pixels[end]
            texts = [row[index] for row in rows if index < len(row) and number_in(row[index]) is None]
            if columns.label_at_an_end and len(texts) > len(rows) / 2:
                columns.label, columns.label_at_an_end = columns.pixels.pop(end), False
                columns.notes.append(f"label in the {word} column")
    return columns


def _from_header(names: list[str], path: Path) -> Columns:
    patterns = [pattern_of(name) for name in names]
    common, count = Counter(patterns).most_common(1)[0]
    numbered = "#" in common and count > len(names) / 2
    rest = [i for i, pattern in enumerate(patterns) if not (numbered and pattern == common)]
    labels = [i for i in rest if patterns[i] in LABEL_NAMES]
    one_hot = [i for i in rest if patterns[i].endswith("#") and patterns[i][:-1] in LABEL_NAMES]
    unknown = [
        i for i in rest if i not in labels and i not in one_hot and patterns[i] not in ROW_NAMES | _REMARKS
    ]
    if numbered:
        columns = _in_pixel_order([i for i, pattern in enumerate(patterns) if pattern == common], names, path)
        labels = labels or ([] if one_hot else unknown)
    else:
        columns = Columns(unknown)
    labels = [i for i in labels if patterns[i] == "label"] or labels
    if len(labels) > 1:
        candidates = ", ".join(repr(names[i]) for i in labels[:5])
        raise UsageError(
            f"{path}: cannot tell which of the columns {candidates} is the label; call one label"
        )
    if labels:
        columns.label = labels[0]
        columns.notes.append(f"label in the column {names[labels[0]]!r}")
    else:
        columns.one_hot = sorted(one_hot, key=lambda i: _numbers(names[i]))
    used = {*columns.pixels, *columns.one_hot, columns.label}
    if ignored := [repr(name) for i, name in enumerate(names) if i not in used]:
        columns.notes.append(f"ignoring the column {', '.join(ignored[:5])}")
    return columns


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(int(digits) for digits in re.findall(r"\d{1,9}", name))


def _in_pixel_order(pixels: list[int], names: list[str], path: Path) -> Columns:
    """Sorting columns by name puts pixel10 before pixel2, so the numbers decide and not the positions."""
    numbers = {i: _numbers(names[i]) for i in pixels}
    pattern = pattern_of(names[pixels[0]])
    if len(set(numbers.values())) < len(pixels):
        if pattern == "#" and len(set(numbers.values())) == len(pixels) - 1:  # pandas: X and y side by side.
            return Columns(pixels)
        raise UsageError(f"{path}: two of its pixel columns have the same name")
    ordered = sorted(pixels, key=numbers.__getitem__)
    first, last = numbers[ordered[0]], numbers[ordered[-1]]
    if pattern == "#x#":  # Row and column, as in 1x1 to 28x28.
        shape = (last[0] - first[0] + 1, last[1] - first[1] + 1)
        if shape[0] * shape[1] != len(pixels):
            raise UsageError(f"{path}: its {len(pixels)} pixel columns do not fill {shape[0]}x{shape[1]}")
        return Columns(ordered, shape=shape)
    if len(first) > 1:  # Which of the numbers is the row? Trust the order.
        return Columns(pixels)
    if last[0] - first[0] + 1 != len(pixels):
        raise UsageError(f"{path}: a column between {names[ordered[0]]} and {names[ordered[-1]]} is missing")
    return Columns(ordered)


def label_comes_first(values: NDArray[Any], path: Path) -> bool:
    """Judge by the values which end of the rows, (n, 1 + pixels), holds the label."""
    first, last = _label_likeness(values[:, 0]), _label_likeness(values[:, -1])
    if first == last:
        raise UsageError(f"{path}: cannot tell whether the label is the first or the last column; {_NAME_IT}")
    return first > last


def _label_likeness(column: NDArray[Any]) -> int:
    """A corner pixel is mostly one value or spread over the whole range. Labels are few and all in use."""
    values, counts = np.unique(column, return_counts=True)
    if (values != np.rint(values)).any() or values[0] < 0:
        return 0
    if not values.any():
        return 1
    plausible = len(values) > 1 and counts.max() <= 0.8 * len(column) and values[-1] < 200
    return 3 if plausible and values[-1] < max(10, 2 * len(values)) else 2

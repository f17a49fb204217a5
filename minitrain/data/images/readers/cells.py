"""The cells of a table of pixels or labels, and the numbers in them."""

import itertools
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from minitrain import text_table
from minitrain.data.images.readers.formats import CONVERT, content_of
from minitrain.errors import UsageError, naming

_PIXELS_IN_ONE_CELL = re.compile(r'(^|,)"?(\d+ ){63,}\d+"?(,|$)')


def rows_in(path: Path, least_columns: int) -> Iterator[text_table.Row]:
    content = content_of(path)
    with naming(path):
        lines = text_table.lines_of(content)
        head = list(itertools.islice(lines, 80))
        last = [line for line in head if line.strip()][-2:]
        if last and all("," in line and _PIXELS_IN_ONE_CELL.search(line) for line in last):
            raise UsageError(f"holds all of an image's pixels in one cell, {CONVERT}")
        separator = text_table.separator_of(head, least_columns)
        yield from text_table.rows_of(itertools.chain(head, lines), separator)


@lru_cache(maxsize=1 << 16)  # Pixels take few values, and looking one up is quicker than parsing it.
def number_in(cell: str) -> float | None:
    """No pixel or label has thousands to separate, so a comma can only be a decimal comma."""
    try:
        return None if "_" in cell else float(cell.replace(",", "."))
    except ValueError:
        return None

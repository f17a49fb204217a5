"""Keep users' text from being run or rewritten by a spreadsheet that opens a CSV file."""

import re

_FORMULA_STARTS = tuple("=+-@＝＋－＠")
# Where the separator is a semicolon or a tab, a spreadsheet starts a new cell in the middle of ours.
_INNER_FORMULA = re.compile(r"(?<=[;\t\r\n])(?=[ \"]*[=+\-@＝＋－＠])")


def as_text(cell: str) -> str:
    """Put an apostrophe before anything that would be taken for a formula. Other text is unchanged.

    The result still has to be quoted, as `csv.writer` does.
    """
    cell = _INNER_FORMULA.sub("'", cell)
    risky = cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(_FORMULA_STARTS)
    return "'" + cell if risky else cell

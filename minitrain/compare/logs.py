"""The training loss by step or by epoch, from the rows of any framework's log."""

import math
import re
from dataclasses import dataclass
from typing import Any

from minitrain.compare.log_columns import column_named, epoch_column, loss_column, step_column, words
from minitrain.compare.log_formats import Row
from minitrain.errors import UsageError

_NO_VALUE = ("", "na", "n/a", "#n/a", "none", "null", "-")


@dataclass(frozen=True)
class Log:
    column: str  # The loss's.
    losses: dict[int, float]  # By the file's own numbers, or by row from 1.
    unit: str  # What those numbers count: "step", "epoch", or "row" if the file does not say.
    notes: list[str]  # What was assumed.


def log_of(rows: list[Row], column: str | None) -> Log:
    rows = [(where, _widened(row)) for where, row in rows]
    names = list({name: None for _, row in rows for name in row})
    if not names:
        raise UsageError("it has no losses")
    loss = loss_column(names, column)
    notes = [] if words(loss) == ["loss"] and not column else [f"the loss is the column {loss!r}"]
    step, is_mean = step_column(names), "epoch" in words(loss)
    position = step or epoch_column(names)
    unit = "step" if step else "epoch" if position or is_mean else "row"
    has_clock = column_named(names, ("wall time", "timestamp"))  # These loggers append when a run is resumed.

    if position and (blank := _ending_in_blanks(rows, loss, position)):
        notes.append(
            f"from {blank[0][0]} on the loss is blank, as pandas writes NaN, so it counts as not finite"
        )
        for _, row in blank:
            row[loss] = None

    losses: dict[int, float] = {}
    for where, row in rows:
        if _is_blank(value := row.get(loss, "")):
            if position is None:
                raise UsageError(f"{where} has no loss, and without a step column the rest cannot be placed")
            continue  # Many loggers give an evaluation a row of its own.
        number = len(losses) + 1 if position is None else _whole(row.get(position), f"{where}: the {unit}")
        if number in losses and has_clock and number > min(losses):
            losses = {earlier: losses[earlier] for earlier in losses if earlier < number}
            notes.append(f"it was resumed at its {unit} {number}, so the later rows count")
        if number in losses:
            raise UsageError(
                f"{where}: {unit} {number} comes twice; log one loss a step, counting on across epochs"
            )
        losses[number] = loss_in(value, where)
    if not losses:
        raise UsageError("it has no losses")
    if is_mean and max(losses) <= len(losses):  # Keras gives TensorBoard the epoch in place of the step.
        unit = "epoch"
    return Log(loss, dict(sorted(losses.items())), unit, notes)


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in _NO_VALUE


def _ending_in_blanks(rows: list[Row], loss: str, position: str) -> list[Row]:
    """The rows of a diverged run: after the last loss, and with nothing that its row lacks, such as a test loss."""

    def filled(row: dict[str, Any]) -> set[str]:
        return {name for name, value in row.items() if not _is_blank(value)}

    last = max((place for place, (_, row) in enumerate(rows) if loss in filled(row)), default=None)
    if last is None:
        return []
    others, step = filled(rows[last][1]) - {loss}, rows[last][1].get(position)
    if last and loss in (before := rows[last - 1][1]) and filled(before) == others:
        return []  # It logs its loss only now and then.
    return [
        (where, row)
        for where, row in rows[last + 1 :]
        if loss in row and position in filled(row) and filled(row) <= others and row[position] != step
    ]


def _widened(row: dict[str, Any]) -> dict[str, Any]:
    """Some loggers give each metric a row, and name it in a cell."""
    key = next((key for key in ("key", "metric", "tag") if isinstance(row.get(key), str)), None)
    if key is None or "value" not in row:
        return row
    return {name: row[name] for name in row if name not in (key, "value")} | {row[key]: row["value"]}


def loss_in(value: Any, where: str) -> float:
    if value is None:  # JSON has no NaN.
        return math.nan
    text = str(value).strip().replace("−", "-")
    if printed := re.fullmatch(r"(?:tensor|Array|array|np\.float\d+)\(([^,]*)(,.*)?\)", text):
        text = printed[1]  # A scalar that was logged without .item().
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        raise UsageError(f"{where}: the loss {str(value)[:40]!r} is not a number") from None
    return number if math.isfinite(number) else math.nan


def _whole(value: Any, what: str) -> int:
    """In a whole number, a mark before three digits separates thousands. But 1.000 may also be 1."""
    text = str(value).strip()
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise UsageError(f"{what} {text!r} is ambiguous; write it as plain digits")
    if re.fullmatch(r"[1-9]\d{0,2}([, '’\xa0\u202f]\d{3})+", text):
        text = re.sub(r"\D", "", text)
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not (0 <= number < 2**53 and number.is_integer()):
        raise UsageError(f"{what} {text[:40]!r} is not a whole number from 0 up")
    return int(number)

"""The training loss by step or by epoch, from the rows of any framework's log."""

from dataclasses import dataclass

import numpy as np

from minitrain.compare.log_columns import (
    columns_called,
    epoch_column,
    loss_candidates,
    loss_column,
    names_a_position,
    step_candidates,
    words,
)
from minitrain.compare.log_formats import Rows
from minitrain.compare.log_table import LogTable
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array

_LOGGER_CALLS = "_step"  # Unless a script gives Weights & Biases the step, it counts the calls of `log`.


@dataclass(frozen=True)
class Log:
    column: str  # The loss's.
    step_column: str | None
    numbers: Array  # The file's own in ascending order, or the rows' from 1.
    losses: Array
    unit: str  # What those numbers count: "step", "epoch", or "row" if the file does not say.
    notes: list[str]  # What was assumed.


def log_of(rows: Rows, column: str | None, step_column: str | None) -> Log:
    def is_wanted(name: str) -> bool:
        is_named = step_column and columns_called(step_column, [name])
        return bool(is_named or names_a_position(name) or loss_candidates([name], column))

    table = LogTable(rows.place, rows.batches, is_wanted)
    if not table.names:
        raise UsageError("it has no losses")
    loss = loss_column([name for name in table.names if not _is_mean_of_the_run(name, table)], column)
    notes = [] if words(loss) == ["loss"] and not column else [f"the loss is the column {loss!r}"]
    used = table.filled(loss)  # Many loggers give an evaluation a row of its own.
    if not used.any():
        raise UsageError("it has no losses")

    step, is_mean = _step_column(table, used, step_column), "epoch" in words(loss)
    position = step or epoch_column(table.names)
    unit = "step" if step and not epoch_column([step]) else "epoch" if position or is_mean else "row"
    if position is None:
        if not used.all():
            where = table.where(int(used.argmin()))
            raise UsageError(f"{where} has no loss, and without a step column the rest cannot be placed")
        return Log(loss, None, np.arange(1, table.length + 1), table.losses(loss, used), unit, notes)

    if rows.is_csv and (blank := _blanks_of_a_diverged_run(table, loss, position, unit)).any():
        where = table.where(int(blank.argmax()))
        notes.append(f"from {where} on the loss is blank, as pandas writes NaN, so it counts as not finite")
        used |= blank
    if (unplaced := used & ~table.filled(position)).any():
        raise UsageError(f"{table.where(int(unplaced.argmax()))} has a loss, but no {unit} in {position!r}")
    numbers, losses = table.whole_numbers(position, used, unit), table.losses(loss, used)
    order = np.argsort(numbers, kind="stable")
    if not np.diff(numbers[order]).all():
        order = _after_resuming(table, used, numbers, unit, notes)
    numbers, losses = numbers[order], losses[order]
    if is_mean and numbers[-1] <= len(numbers):  # Keras gives TensorBoard the epoch in place of the step.
        unit = "epoch"
    elif step == _LOGGER_CALLS and not step_column and numbers[-1] == len(numbers) - 1:
        numbers, unit = numbers + 1, "row"
    return Log(loss, step, numbers, losses, unit, notes)


def _is_mean_of_the_run(name: str, table: LogTable) -> bool:
    """Beside its "loss" of each step, Hugging Face's Trainer logs one "train_loss" when it ends."""
    said = words(name)
    if said[-2:] != ["train", "loss"] or [*said[:-2], "loss"] not in map(words, table.names):
        return False
    return said[:-2] == ["train"] or np.isfinite(table.losses(name, table.filled(name))).sum() == 1


def _step_column(table: LogTable, used: Array, wanted: str | None) -> str | None:
    """Of the counters in the rows that have a loss. If several could be the step, they must agree."""
    named = columns_called(wanted, table.names) if wanted else []
    complete = [name for name in table.names if table.filled(name)[used].all()]
    candidates = named or step_candidates(complete) or step_candidates(table.names)
    if len(candidates) > 1:
        first, *others = (table.losses(name, used) for name in candidates)
        if not all(np.array_equal(first, other) for other in others):
            listed = ", ".join(map(repr, candidates))
            raise UsageError(f"cannot tell which of {listed} is the step; name it with --step-column")
    return min(candidates, key=lambda name: name == _LOGGER_CALLS, default=None)


def _blanks_of_a_diverged_run(table: LogTable, loss: str, position: str, unit: str) -> Array:
    """The rows after the last loss that have nothing which its row lacks, such as a test loss."""
    last = int(np.flatnonzero(table.filled(loss))[-1])
    blank = table.filled(position) & (np.arange(table.length) > last)
    if not blank.any() or not table.filled(position)[last]:
        return np.zeros(table.length, bool)
    filled = {name: table.filled(name) for name in table.names}
    if last and all(rows[last - 1] == (rows[last] and name != loss) for name, rows in filled.items()):
        return np.zeros(table.length, bool)  # It logs its loss only now and then.
    for rows in filled.values():
        blank &= rows[last] | ~rows
    (step,) = table.whole_numbers(position, np.arange(table.length) == last, unit)
    blank[blank.copy()] = table.whole_numbers(position, blank, unit) != step
    return np.asarray(blank)


def _after_resuming(table: LogTable, used: Array, numbers: Array, unit: str, notes: list[str]) -> Array:
    """Which of `numbers` count, in ascending order. Loggers that write the time append when a run is resumed."""
    has_clock = any(words(name) in (["wall", "time"], ["timestamp"]) for name in table.names)
    places: dict[int, int] = {}
    for place, number in enumerate(numbers.tolist()):
        if number in places and has_clock and number > min(places):
            places = {earlier: places[earlier] for earlier in places if earlier < number}
            notes.append(f"it was resumed at its {unit} {number}, so the later rows count")
        if number in places:
            raise UsageError(
                f"{table.where(np.flatnonzero(used)[place])}: {unit} {number} comes twice; log one loss per step, "
                "counting on across epochs, or name the column that does so with --step-column"
            )
        places[number] = place
    return np.array([places[number] for number in sorted(places)])

"""Loss curves, from a run folder or from the log of any framework."""

import math
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minitrain.compare.log_formats import EVENT_FILES, read_rows
from minitrain.compare.logs import log_of
from minitrain.data import batching
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.runs import folder as run_folder


@dataclass(frozen=True)
class Curve:
    """A loss for each of `numbers`, which count `unit`s from 1 and ascend. NaN stands for one that was not finite."""

    name: str
    numbers: Array
    losses: Array
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # What was assumed in reading it.
    unit: str = "step"  # Or "epoch", or "row" for a log that numbers nothing.
    may_count_from_0: bool = False  # A log that skips the first steps does not show where it counts from.
    steps_per_epoch: int | None = None
    column: str = "loss"
    step_column: str | None = None


def read_curve(
    path: Path,
    column: str | None = None,
    pattern: re.Pattern[str] | None = None,
    first_step: int | None = None,
    step_column: str | None = None,
) -> Curve:
    """`column` names the loss, `pattern` finds it in printed lines, and `first_step` is where a log counts from."""
    name = str(path).encode(errors="replace").decode()  # A name that is not UTF-8 cannot be drawn or printed.
    if not path.exists():
        raise UsageError(f"there is no run folder or file at {name}")
    if path.is_dir() and ((path / run_folder.CONFIG).exists() or not any(path.glob(EVENT_FILES))):
        return _curve_of_run(name, path)
    try:
        log = log_of(read_rows(path, column, pattern), column, step_column)
    except (UsageError, EOFError, zlib.error) as error:
        raise UsageError(f"{name}: {error}") from None
    is_told = first_step is not None and log.unit == "step"
    from_0 = bool(log.numbers[0] == 0)
    shows_start = log.unit == "row" or from_0 or log.numbers[:2].tolist() == [1, 2]
    if is_told and (from_0 or not shows_start):  # A log of steps 1, 2, … may be the other file.
        from_0 = first_step == 0
    notes = log.notes + [f"its {log.unit}s count from 0, so 1 was added to each"] * from_0
    return Curve(
        name,
        log.numbers + from_0,
        log.losses,
        notes=tuple(notes),
        unit=log.unit,
        may_count_from_0=not (shows_start or is_told),
        column=log.column,
        step_column=log.step_column,
    )


def _curve_of_run(name: str, path: Path) -> Curve:
    config, summary_path = run_folder.read_config(path), path / run_folder.SUMMARY
    summary = run_folder.read_json(summary_path) if summary_path.exists() else {}
    records = run_folder.read_records(path / run_folder.METRICS)
    if not records:
        raise UsageError(f"{name} has no steps to compare")
    by_step = {record["step"]: record.get("loss") for record in records}
    steps = sorted(by_step)
    try:
        losses = np.array([by_step[step] for step in steps], float)
    except (ValueError, TypeError):
        raise UsageError(f"{path / run_folder.METRICS} has a loss that is not a number") from None
    losses[np.isinf(losses)] = math.nan
    epoch = next((r["step"] - 1 for r in records if r.get("epoch") == 2), None)
    if epoch is None and "train_examples" in summary and "batch_size" in config:
        epoch = batching.steps_per_epoch(summary["train_examples"], config["batch_size"], config["drop_last"])
    return Curve(name, np.array(steps), losses, config, summary, steps_per_epoch=epoch)

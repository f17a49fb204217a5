"""Loss curves, from a run folder or from the log of any framework."""

import re
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from minitrain.compare.log_formats import EVENT_FILES, read_rows
from minitrain.compare.logs import log_of, loss_in
from minitrain.data import batching
from minitrain.errors import UsageError
from minitrain.runs import folder as run_folder


@dataclass(frozen=True)
class Curve:
    """`losses` is by `unit`, counted from 1; NaN stands for a loss that was not finite."""

    name: str
    losses: dict[int, float]
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # What was assumed in reading it.
    unit: str = "step"  # Or "epoch", or "row" for a log that numbers nothing.
    may_count_from_0: bool = False  # A log that skips the first steps does not show where it counts from.
    steps_per_epoch: int | None = None
    column: str = "loss"

    def named(self, name: str) -> "Curve":
        return replace(self, name=name)


def read_curve(
    path: Path,
    column: str | None = None,
    pattern: re.Pattern[str] | None = None,
    first_step: int | None = None,
) -> Curve:
    """`column` names the loss, `pattern` finds it in printed lines, and `first_step` is where a log counts from."""
    name = str(path).encode(errors="replace").decode()  # A name that is not UTF-8 cannot be drawn or printed.
    if not path.exists():
        raise UsageError(f"there is no run folder or file at {name}")
    if path.is_dir() and ((path / run_folder.CONFIG).exists() or not any(path.glob(EVENT_FILES))):
        return _curve_of_run(name, path)
    try:
        log = log_of(read_rows(path, column, pattern), column)
    except (UsageError, EOFError, zlib.error) as error:
        raise UsageError(f"{name}: {error}") from None
    is_told = first_step is not None and log.unit == "step"
    shows_start = log.unit == "row" or 0 in log.losses or {1, 2} <= log.losses.keys()
    from_0 = 0 in log.losses
    if is_told and (from_0 or not shows_start):  # A log of steps 1, 2, … may be the other file.
        from_0 = first_step == 0
    notes = log.notes + [f"its {log.unit}s count from 0, so 1 was added to each"] * from_0
    losses = {number + from_0: loss for number, loss in log.losses.items()}
    is_open = not (shows_start or is_told)
    return Curve(name, losses, notes=tuple(notes), unit=log.unit, may_count_from_0=is_open, column=log.column)


def _curve_of_run(name: str, path: Path) -> Curve:
    config, summary_path = run_folder.read_config(path), path / run_folder.SUMMARY
    summary = run_folder.read_json(summary_path) if summary_path.exists() else {}
    records = run_folder.read_records(path / run_folder.METRICS)
    if not records:
        raise UsageError(f"{name} has no steps to compare")
    losses = {r["step"]: loss_in(r.get("loss"), f"{name}: step {r['step']}") for r in records}
    epoch = next((r["step"] - 1 for r in records if r.get("epoch") == 2), None)
    if epoch is None and "train_examples" in summary and "batch_size" in config:
        epoch = batching.steps_per_epoch(summary["train_examples"], config["batch_size"], config["drop_last"])
    return Curve(name, losses, config, summary, steps_per_epoch=epoch)

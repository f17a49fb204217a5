"""The planner's output. A row is one ZeRO stage on one mesh, and docs/planner.md lists its keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minitrain.plan.simulator import Timeline

Row = dict[str, Any]

_WORTH_NAMING = 0.1  # Of a step.


@dataclass(frozen=True)
class Plan:
    title: str
    groups: list[list[Row]]  # One for each number of ranks.
    timeline: Callable[[], Timeline]  # Of the first row.
    notes: list[str]


def memory_row(state: dict[str, float], transient: float | None) -> Row:
    total = sum(state.values())
    buffers = {} if transient is None else {"transient": transient, "peak": total + transient}
    return {
        "model_state_bytes": total,
        "memory_bytes": state | buffers,
        "needed_bytes": total + (transient or 0),
    }


def what_binds(row: Row) -> str:
    """Memory, if it does not fit. Else the largest loss of time, if that is a tenth of the step. Else compute."""
    if not row.get("fits", True):
        return "memory"
    losses = {f"{group} traffic": seconds for group, seconds in row["seconds_by_group"].items()}
    losses["pipeline bubble"] = row["bubble_seconds"]
    worst = max(losses, key=losses.__getitem__)
    return worst if losses[worst] >= _WORTH_NAMING * row["step_seconds"] else "compute"


def in_whole_bytes(row: Row, are_bytes: bool = False) -> Row:
    rounded: Row = {}
    for key, value in row.items():
        if isinstance(value, dict):
            value = in_whole_bytes(value, "bytes" in key)
        elif isinstance(value, list):
            value = [in_whole_bytes(item) for item in value]
        elif isinstance(value, float) and (are_bytes or "bytes" in key):
            value = round(value)
        rounded[key] = value
    return rounded

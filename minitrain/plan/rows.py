"""A row of the planner's output: one ZeRO stage on one mesh. docs/planner.md lists the keys."""

from typing import Any

Row = dict[str, Any]

_WORTH_NAMING = 0.1  # Of a step.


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

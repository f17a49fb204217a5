"""The planner's rows as a table. All sizes have one unit, so that they compare at a glance."""

from typing import Any

from tabulate import SEPARATING_LINE, tabulate

from minitrain.plan.step_cost import Row

_GROUPS = {"data": "replicas", "pipeline": "stages", "tensor": "tensor"}


def table(groups: list[list[Row]], ranked: bool = False) -> str:
    """`ranked` rows differ in their mesh, and have no room for every figure."""
    rows = [row for group in groups for row in group]
    unit, scale = ("GB", 1e9) if rows[0]["parameters"] >= 5e8 else ("MB", 1e6)
    on_a_mesh = ranked or any("mesh" in row and row["mesh"]["data"] < row["ranks"] for row in rows)

    def size(count: float) -> str:
        return f"{count / scale:,.2f}" if count >= scale / 10 or not count else f"{count / scale:.2g}"

    def cells(row: Row) -> dict[str, str]:
        memory, shown = row["memory_bytes"], {"ranks": f"{row['ranks']:,}"}
        if on_a_mesh:
            shown |= {
                name: f"{row['mesh'][axis]:,}"
                for name, axis in (("DP", "data"), ("TP", "tensor"), ("PP", "pipeline"))
            }
        shown["stage"] = row["stage"]
        if ranked:
            shown["micro-\nbatch"] = f"{row['micro_batch_size']:,}"
        shown[f"state\n{unit}"] = size(row["model_state_bytes"])
        if "peak" in memory and not on_a_mesh:
            shown[f"with buffers\n{unit}"] = size(memory["peak"])
        if "activations" in memory:
            shown[f"activations\n{unit}"] = size(memory["activations"] + row["recomputed_bytes"])
            shown[f"in all\n{unit}"] = size(row["needed_bytes"])
        if on_a_mesh and not ranked:
            shown |= {
                f"to {name}\n{unit}": size(row["bytes_sent_by_group"][axis]) for axis, name in _GROUPS.items()
            }
        else:
            shown[f"sent a step\n{unit}"] = size(row["bytes_sent_per_step"])
        if "fits" in row:
            shown["fits"] = "yes" if row["fits"] else "no"
            if not on_a_mesh:
                shown["largest model\nparameters"] = _short_count(row["largest_parameters"])
        if "step_seconds" in row:
            for part in ("compute", "communication", *["bubble"] * on_a_mesh, "step"):
                shown[f"{part}\nms"] = f"{1e3 * row[f'{part}_seconds']:,.1f}"
        return shown

    lines: list[Any] = []
    for group in groups:
        lines += [SEPARATING_LINE, *(list(cells(row).values()) for row in group)]
    return tabulate(lines[1:], list(cells(rows[0])), disable_numparse=True, stralign="right")


def _short_count(count: int) -> str:
    for letter, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:,.2f}{letter}"
    return f"{count:,}"

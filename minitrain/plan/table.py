"""The planner's rows as a table. All sizes have one unit, so that they compare at a glance."""

from typing import Any

from tabulate import SEPARATING_LINE, tabulate

from minitrain.plan.rows import Row

_AXES = {"data": "DP", "tensor": "TP", "pipeline": "PP", "context": "CP", "experts": "EP"}
_GROUPS = {"data": "replicas", "expert_replicas": "experts' replicas"}


def table(groups: list[list[Row]], ranked: bool = False) -> str:
    """`ranked` rows differ in their mesh, and have no room for every figure."""
    rows = [row for group in groups for row in group]
    unit, scale = ("GB", 1e9) if rows[0]["parameters"] >= 5e8 else ("MB", 1e6)
    on_a_mesh = ranked or any(
        "mesh" in row and row["mesh"]["data"] < row["ranks"] * (row["mesh"].get("experts", 1)) for row in rows
    )
    axes = [
        a
        for a in _AXES
        if a not in ("context", "experts") or any(r.get("mesh", {}).get(a, 1) > 1 for r in rows)
    ]
    on_gpus = "mfu" in rows[0]

    def size(count: float) -> str:
        return f"{count / scale:,.2f}" if count >= scale / 10 or not count else f"{count / scale:.2g}"

    def cells(row: Row) -> dict[str, str]:
        memory, shown = row["memory_bytes"], {"ranks": f"{row['ranks']:,}"}
        if on_a_mesh:
            shown |= {_AXES[axis]: f"{row['mesh'][axis]:,}" for axis in axes}
        shown["ZeRO\nstage"] = row["stage"]
        if ranked and on_gpus:
            several = f" ×{row['virtual_stages']}" * (row["virtual_stages"] > 1)
            shown["schedule"] = row["schedule"] + several if row["mesh"]["pipeline"] > 1 else ""
        if ranked:
            shown["micro-\nbatch"] = f"{row['micro_batch_size']:,}"
        shown[f"state\n{unit}"] = size(row["model_state_bytes"])
        if "peak" in memory and not on_a_mesh:
            shown[f"with buffers\n{unit}"] = size(memory["peak"])
        if "activations" in memory:
            shown[f"activations\n{unit}"] = size(memory["activations"] + row.get("recomputed_bytes", 0))
            shown[f"in all\n{unit}"] = size(row["needed_bytes"])
        if on_a_mesh and not ranked and not on_gpus:
            for group, sent in row["bytes_sent_by_group"].items():
                shown[f"to {_GROUPS.get(group, group)}\n{unit}"] = size(sent)
        elif not on_gpus:
            shown[f"sent per step\n{unit}"] = size(row["bytes_sent_per_step"])
        if "fits" in row:
            shown["fits"] = "yes" if row["fits"] else "no"
            if not on_a_mesh and not on_gpus:
                shown["largest model\nparameters"] = _short_count(row["largest_parameters"])
        if "step_seconds" in row:
            parts = [] if ranked and on_gpus else ["compute", "communication", *["bubble"] * on_a_mesh]
            shown |= {f"{part}\nms": f"{1e3 * row[f'{part}_seconds']:,.1f}" for part in (*parts, "step")}
        if on_gpus:
            shown |= {"tokens\nper second": f"{row['tokens_per_second']:,.0f}", "MFU": f"{row['mfu']:.1%}"}
        if "bound_by" in row and (ranked or on_gpus):
            shown["bound by"] = row["bound_by"]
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

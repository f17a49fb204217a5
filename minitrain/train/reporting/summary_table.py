"""The table that ends a run: the most that any rank measured, beside the formulas."""

from dataclasses import replace
from typing import Any

from minitrain.engine.scheduling import schedule_name
from minitrain.meter.formulas import (
    Workload,
    bytes_sent_per_step,
    expert_replica_bytes,
    ideal_bubble,
    model_state_bytes,
)
from minitrain.train.settings import Settings

_ROWS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimiser state",
    "model_state_bytes": "model state",
    "transient": "transient buffers",
    "peak": "state + buffers",
    "activations": "activations",
    "peak_with_activations": "state + buffers + activations",
    "peak_rss_bytes": "peak of the process",
    "bytes_sent_per_step": "sent per step",
}
_GROUP_ROWS = {
    "data": "to other replicas",
    "pipeline": "to other pipeline stages",
    "tensor": "to tensor-parallel ranks",
    "context": "round the context ring",
    "experts": "to and from experts",
    "expert_replicas": "to the experts' replicas",
}


def cost_table(summary: dict[str, Any]) -> str:
    """This ZeRO stage's formula is for the fullest rank's part of the model, and DDP's for all of it on each rank."""
    from tabulate import tabulate

    stage, work, mesh = summary["stage"], Workload(**summary["workload"]), summary["mesh"]
    measured = _most(summary["memory_bytes"]) | _most(summary["bytes_sent_by_group"])
    measured |= {key: max(summary[key]) for key in _ROWS if isinstance(summary.get(key), list)}
    own, plain, rows = _formulas(stage, work), replace(work, exact=False), dict(_ROWS)
    columns = {"measured": measured, f"{stage} formula": own}
    if mesh["data"] < summary["ranks"] or "experts" in mesh:
        own["data"] = own.pop("bytes_sent_per_step")
        plain = replace(plain, parameters=summary["parameters"], ranks=summary["ranks"], experts=None)
        own |= summary.get("formula_by_group", {}) | {"expert_replicas": expert_replica_bytes(stage, work)}
        shown = [group for group in _GROUP_ROWS if mesh.get(group, 1) > 1 or measured.get(group)]
        rows |= {group: _GROUP_ROWS[group] for group in shown}
        if "context" in mesh:
            rows["data"] = "to ranks with the same weights"
        columns["without a mesh: ddp"] = _formulas("ddp", plain)
    else:
        columns.setdefault("ddp formula", _formulas("ddp", plain))
    cells = [
        [label, *(column[key] / 1e6 if key in column else None for column in columns.values())]
        for key, label in rows.items()
    ]
    return tabulate(cells, ["MB per rank", *columns], floatfmt=",.3f")


def remarks(summary: dict[str, Any], settings: Settings) -> list[str]:
    """What a reader needs to make sense of the table."""
    work, stages, lines = Workload(**summary["workload"]), summary["mesh"]["pipeline"], []
    if work.ranks > 1 and summary["memory_bytes"][0]["transient"] > summary["model_state_bytes"][0]:
        lines.append(
            "The buffers follow the largest unit (a group of layers), and here outweigh the state; try a deeper model."
        )
    if (
        summary["mesh"]["tensor"] == stages == 1
        and (in_units := work.parameters + work.frozen) > summary["parameters"]
    ):
        lines.append(f"With the copies of tied weights, the units hold {in_units:,} parameters.")
    if stages > 1:
        lines.append("Each row is the most on any rank, so rows need not add up.")
    if settings.recompute:
        known = [size for size in summary["recomputed_bytes"] if size is not None]
        about = f": about {max(known) / 1e6:,.3f} MB more" if known else ""
        lines.append(
            f"Only kept activations count. Backward recomputes the others, a few layers at a time{about}."
        )
    reduces_each = work.exact or summary["stage"] in ("zero2", "zero3")
    if work.exact or (work.rounds > 1 and (stages == 1 or (reduces_each and work.ranks > 1))):
        who = "--exact" if work.exact else "ZeRO-2 or 3"
        lines.append(
            f"A step has {work.rounds} round(s) of micro-batches. Unlike plain DDP, {who} sums gradients after each."
        )
    if stages > 1:
        held = ", ".join(f"{count:g}" for count in summary["most_in_flight"][:: summary["ranks"] // stages])
        schedule = schedule_name(settings.pipeline)
        bubble = ideal_bubble(schedule, stages, settings.virtual_stages or 2, work.rounds)
        bound = "would be, with F, B and W of equal length," if schedule == "zb-h1" else "is at least"
        lines.append(
            f"Under {schedule} the pipeline stages held {held} of {work.rounds} micro-batch(es) at once."
            + ("" if bubble is None else f" The bubble, or idle time, {bound} {bubble:.0%} of a step.")
        )
    if "experts" in summary.get("formula_by_group", ()):
        lines.append("The formula for the experts' traffic is for an even load.")
    if skipped := summary["skipped_steps"]:
        lines.append(
            f"{skipped:,} of {summary['steps']:,} steps were skipped: the loss or its gradient was not finite."
        )
    return lines


def _most(by_rank: list[dict[str, int]]) -> dict[str, float]:
    return {key: max(rank[key] for rank in by_rank) for key in by_rank[0]}


def _formulas(stage: str, work: Workload) -> dict[str, float]:
    state = model_state_bytes(stage, work)
    return state | {
        "model_state_bytes": sum(state.values()),
        "bytes_sent_per_step": bytes_sent_per_step(stage, work),
    }

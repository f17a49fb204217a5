"""A run folder, read for showing. A run may be unfinished, untraced, or without memory figures."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minitrain.errors import UsageError
from minitrain.meter import formulas
from minitrain.meter.meter import MODEL_STATE
from minitrain.nn.arrays import Array
from minitrain.report.mesh_spans import on_mesh
from minitrain.report.model_map import ModelMap
from minitrain.report.traced_step import TracedStep, typical_step
from minitrain.runs import folder as run_folder

Points = list[tuple[int, float]]  # (step, value), with NaN where the value is not finite.
Traffic = dict[str, dict[str, float]]  # By name, the mean "calls", "bytes_sent" and "seconds" per step.
_TRAFFIC = ("calls", "bytes_sent", "seconds")


class Costs:
    """Bytes per rank: the most that any rank measured, and what the ZeRO stage's formula gives."""

    def __init__(self, summary: dict[str, Any]) -> None:
        stage, work = summary["stage"], formulas.Workload(**summary["workload"])
        self.memory = {
            kind: max(float(rank[kind]) for rank in summary["memory_bytes"])
            for kind in (*MODEL_STATE, "transient", "peak", "activations", "peak_with_activations")
            if "activations" not in kind or kind in summary["memory_bytes"][0]  # Older folders lack those.
        }
        self.memory_formula = formulas.model_state_bytes(stage, work)
        self.state = sum(self.memory[kind] for kind in MODEL_STATE)
        self.state_by_rank = [float(size) for size in summary["model_state_bytes"]]
        self.recomputed = max(map(number, summary.get("recomputed_bytes", [None])))  # NaN if it is not known.
        self.process_peak = max(map(float, summary["peak_rss_bytes"]))
        self.rounds = int(work.rounds)
        self.most_in_flight = [float(count) for count in summary.get("most_in_flight", [])]  # By rank.

        self.sent = max(map(float, summary["bytes_sent_per_step"]))
        self.other_sent = max(map(float, summary["other_bytes_per_step"]))
        by_group = summary.get("bytes_sent_by_group", [{"data": self.sent}])
        self.sent_by_group = {group: max(float(rank[group]) for rank in by_group) for group in by_group[0]}
        self.formula_by_group = {group: number(n) for group, n in summary.get("formula_by_group", {}).items()}
        self.formula_by_group["data"] = formulas.bytes_sent_per_step(stage, work)
        self.formula_by_group["expert_replicas"] = formulas.expert_replica_bytes(stage, work)
        self.traffic = _most_traffic(summary["traffic_per_step"])  # By collective.
        self.sent_by_collective = {name: traffic["bytes_sent"] for name, traffic in self.traffic.items()}
        self.traffic_by_group = _most_traffic([_totals(rank) for rank in summary.get("traffic_by_group", [])])


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    config: dict[str, Any]
    summary: dict[str, Any]  # Empty until the run has finished.
    training: dict[str, Points]  # "loss", and each metric by its name.
    test: dict[str, Points]
    costs: Costs | None
    traced: TracedStep | None
    layout: ModelMap | None  # Older folders do not say.
    expert_loads: dict[str, Array]  # By mixture, a row per step: its number, and then each expert's tokens.

    @property
    def steps(self) -> int:
        return len(self.training["loss"])

    @property
    def metrics(self) -> list[str]:
        """Those with any value. Accuracy has none where the targets are no labels."""
        return [
            name
            for name in self.training
            if name != "loss"
            and any(math.isfinite(value) for _, value in self.training[name] + self.test[name])
        ]

    def last_test(self, name: str) -> float:
        return self.test[name][-1][1] if self.test.get(name) else math.nan

    @property
    def samples_per_second(self) -> float:
        return number(self.summary.get("samples_per_second")) or math.nan

    @property
    def weights_hash(self) -> str:
        return str(self.summary.get("weights_sha256") or "")


def number(value: object) -> float:
    """NaN for null, and for anything else that is not a finite number."""
    return float(value) if isinstance(value, int | float) and abs(value) < 1e308 else math.nan


def read_run(folder: Path) -> StoredRun:
    config = run_folder.read_config(folder)
    finished = (folder / run_folder.SUMMARY).exists()
    summary = run_folder.read_json(folder / run_folder.SUMMARY) if finished else {}
    # A resumed run leaves the earlier job's trace, perhaps of another ZeRO stage, until it writes its own.
    has_trace = finished and config.get("trace") and (folder / run_folder.TRACE).exists()
    trace = run_folder.read_json(folder / run_folder.TRACE) if has_trace else None
    steps = run_folder.read_records(folder / run_folder.METRICS)
    evaluations = run_folder.read_records(folder / run_folder.EVALUATIONS)
    reading = run_folder.CONFIG
    try:
        layout = ModelMap(config) if "placement" in config else None
        reading = run_folder.SUMMARY
        costs = Costs(summary) if "memory_bytes" in summary else None
        reading = run_folder.TRACE
        traced = typical_step(trace["traceEvents"]) if trace else None
        if traced and layout and layout.is_mesh:
            traced = on_mesh(traced, layout.tensor, layout.pipeline)
        reading = run_folder.METRICS
        loads = _expert_loads(steps)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{folder / reading} is damaged: {error!r}") from error
    metrics = config.get("metrics", {})  # Older folders name none, and have accuracy alone.
    if not isinstance(metrics, dict):
        raise UsageError(f"{folder / run_folder.CONFIG} is damaged: its metrics are not listed by name")
    names = ["loss", "accuracy", *metrics]
    training, test = _curves(steps, names), _curves(evaluations, names)
    return StoredRun(folder, config, summary, training, test, costs, traced, layout, loads)


def _curves(records: list[dict[str, Any]], names: list[str]) -> dict[str, Points]:
    return {name: [(r["step"], number(r.get(name))) for r in records] for name in names}


def _expert_loads(records: list[dict[str, Any]]) -> dict[str, Array]:
    rows: dict[str, list[list[float]]] = {}
    for record in records:
        for mixture, tokens in record.get("expert_load", {}).items():
            rows.setdefault(mixture, []).append([record["step"], *tokens])
    return {mixture: np.array(load, np.int64) for mixture, load in rows.items()}


def _totals(by_group: dict[str, Traffic]) -> Traffic:
    """For each group, over its collectives."""
    return {
        group: {key: sum(t[key] for t in calls.values()) for key in _TRAFFIC}
        for group, calls in by_group.items()
    }


def _most_traffic(by_rank: list[Traffic]) -> Traffic:
    """Pipeline stages need not make the same calls."""
    return {
        name: {key: max(float(rank[name][key]) for rank in by_rank if name in rank) for key in _TRAFFIC}
        for name in sorted({name for rank in by_rank for name in rank})
    }

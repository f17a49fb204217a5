"""The bytes held, the bytes sent and the seconds of one step, from formulas."""

from dataclasses import dataclass, replace
from typing import Any

from minitrain.meter import formulas
from minitrain.meter.formulas import Workload
from minitrain.parallel.layout import padded_size
from minitrain.plan.rank_share import Part
from minitrain.train.activation_memory import in_flight
from minitrain.train.settings import Settings

Row = dict[str, Any]  # docs/planner.md lists the keys.


@dataclass(frozen=True)
class Speeds:
    """Of one rank."""

    bandwidth: float  # Bytes sent a second, while receiving as many.
    latency: float  # Seconds a message.
    samples_per_second: float  # Through the whole model, when it has nobody to wait for.
    ranks_per_machine: int = 1
    local_bandwidth: float = 0.0

    def bandwidth_among(self, neighbours: int, ranks: int) -> float:
        """For a group that lies within a block of so many consecutive ranks, in a job of `ranks`."""
        is_local = ranks <= self.ranks_per_machine or self.ranks_per_machine % neighbours == 0
        return self.local_bandwidth if is_local and self.local_bandwidth else self.bandwidth


@dataclass(frozen=True)
class StepCost:
    """One step of a job, as its busiest replica has it."""

    settings: Settings
    ranks: int
    work: Workload
    speeds: Speeds | None

    @property
    def micro_batch(self) -> int:
        return min(self.settings.micro_batch_on(self.ranks), self.settings.batch_size)

    @property
    def examples(self) -> int:
        """The first replica is dealt the first micro-batch of every round, and the others wait for it."""
        full_rounds, rest = divmod(self.settings.batch_size, self.micro_batch * self.work.ranks)
        return full_rounds * self.micro_batch + min(rest, self.micro_batch)

    def data_parallel(self, stage: str, work: Workload, units: int, largest_unit: float | None) -> Row:
        memory = formulas.model_state_bytes(stage, work)
        row: Row = {"model_state_bytes": (state := sum(memory.values())), "memory_bytes": memory}
        if largest_unit:
            memory["transient"] = formulas.transient_bytes(stage, work, largest_unit)
            memory["peak"] = state + memory["transient"]
        row["needed_bytes"] = memory.get("peak", state)
        row["bytes_sent_per_step"] = formulas.bytes_sent_per_step(stage, work)
        if speeds := self.speeds:
            bandwidth = speeds.bandwidth_among(self.settings.tp_size * work.ranks, self.ranks)
            row["compute_seconds"] = self.examples / speeds.samples_per_second
            row["communication_seconds"] = formulas.communication_seconds(
                stage, work, units, bandwidth, speeds.latency
            )
            row["step_seconds"] = row["compute_seconds"] + row["communication_seconds"]
        return row

    def on_mesh(self, stage: str, parts: list[Part]) -> Row:
        """Each figure is the most on any rank."""
        by_stage = [self._of_part(stage, part, number) for number, part in enumerate(parts)]
        settings, row = self.settings, _most(by_stage)
        row["mesh"] = {"data": self.work.ranks, "pipeline": settings.pp_size, "tensor": settings.tp_size}
        row["micro_batch_size"] = self.micro_batch
        if self.speeds:
            # The first micro-batch passes every stage, and the others follow at the pace of the slowest.
            paces = [rank.pop("_pace") for rank in by_stage]
            slowest = max(by_stage, key=lambda rank: rank["step_seconds"])
            row |= {key: slowest[key] for key in ("compute_seconds", "communication_seconds")}
            row["bubble_seconds"] = sum(paces) - row.pop("_pace")
            row["step_seconds"] += row["bubble_seconds"]
        return row | {"pipeline_stages": by_stage} if len(parts) > 1 else row

    def _of_part(self, stage: str, part: Part, number: int) -> Row:
        settings, replicas, rounds = self.settings, self.work.ranks, self.work.rounds
        padded = [padded_size(size, replicas) for size in part.unit_sizes]
        row = self.data_parallel(stage, replace(self.work, parameters=sum(padded)), len(padded), max(padded))

        held = in_flight(settings, rounds)[number]
        memory, each = row["memory_bytes"], part.activations
        if (scratch := part.scratch_bytes * self.micro_batch) > memory["transient"]:
            memory["transient"] = scratch
            memory["peak"] = row["needed_bytes"] = row["model_state_bytes"] + scratch
        memory["activations"] = each.kept * min(held * self.micro_batch, self.examples)
        row["recomputed_bytes"] = each.recomputed * self.micro_batch
        memory["peak_with_activations"] = memory["peak"] + memory["activations"]
        row["needed_bytes"] += (
            memory["activations"] + (each.recomputed + part.logits_bytes) * self.micro_batch
        )
        row["most_in_flight"] = held

        tied = part.tied * settings.storage_dtype.itemsize / (replicas if formulas.SHARDED[stage] else 1)
        sent = row["bytes_sent_by_group"] = {
            "data": row["bytes_sent_per_step"],
            "pipeline": part.pipeline_bytes * self.examples + tied,
            "tensor": part.tensor_bytes * self.examples,
        }
        row["bytes_sent_per_step"] = sum(sent.values())

        if speeds := self.speeds:
            messages = rounds * (part.neighbours + 2 * (settings.tp_size - 1) * part.tensor_sums)
            within_a_pass = (
                messages * speeds.latency
                + sent["tensor"] / speeds.bandwidth_among(settings.tp_size, self.ranks)
                + sent["pipeline"] / speeds.bandwidth_among(self.ranks, self.ranks)
            )
            row["compute_seconds"] *= part.work
            row["communication_seconds"] += within_a_pass
            row["step_seconds"] = row["compute_seconds"] + row["communication_seconds"]
            row["_pace"] = (row["compute_seconds"] + within_a_pass) / rounds
        return row


def _most(rows: list[Row]) -> Row:
    return {
        key: _most([row[key] for row in rows]) if isinstance(value, dict) else max(row[key] for row in rows)
        for key, value in rows[0].items()
    }

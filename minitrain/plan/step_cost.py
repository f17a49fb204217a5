"""The bytes held, the bytes sent and the seconds of one step of minitrain's own training, from formulas."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from minitrain.meter import formulas
from minitrain.meter.formulas import Workload
from minitrain.nn.arrays import Array
from minitrain.parallel.layout import padded_size
from minitrain.plan.rank_share import StageShare
from minitrain.plan.rows import Row
from minitrain.plan.shape import ModelShape
from minitrain.plan.simulator import PassTimes, Timeline
from minitrain.plan.timed_schedule import TimedSchedule
from minitrain.train.from_settings import rounds
from minitrain.train.settings import Settings

Traffic = defaultdict[str, Array]  # By group, the bytes and the messages that a rank sends in a step.


@dataclass(frozen=True)
class Speeds:
    """Of one rank."""

    bandwidth: float  # Bytes sent per second, while receiving as many.
    latency: float  # Seconds per message.
    samples_per_second: float  # Through the whole model, when it has nobody to wait for.
    ranks_per_machine: int = 1
    local_bandwidth: float = 0.0

    def bandwidth_among(self, neighbours: int, ranks: int) -> float:
        """For a group that lies within a block of so many consecutive ranks, in a job of `ranks`."""
        is_local = ranks <= self.ranks_per_machine or self.ranks_per_machine % neighbours == 0
        return self.local_bandwidth if is_local and self.local_bandwidth else self.bandwidth


class StepCost:
    """One step of a job at a ZeRO stage, as its busiest replica has it."""

    def __init__(self, settings: Settings, ranks: int, zero_stage: str, speeds: Speeds | None) -> None:
        self.settings, self.ranks, self.zero_stage, self.speeds = settings, ranks, zero_stage, speeds
        self.replicas, self.rounds = settings.replicas_on(ranks), rounds(settings, ranks)
        self.micro_batch = min(settings.micro_batch_on(ranks), settings.batch_size)
        # The first replica is dealt the first micro-batch of every round, and the others wait for it.
        full_rounds, rest = divmod(settings.batch_size, self.micro_batch * self.replicas)
        self.examples = full_rounds * self.micro_batch + min(rest, self.micro_batch)

    def without_mesh(self, work: Workload, units: int | None) -> Row:
        """For a model of which only the size is known, and perhaps its number of equal `units`."""
        work = replace(work, ranks=self.replicas, rounds=self.rounds, exact=self.settings.exact)
        transient = units and formulas.transient_bytes(self.zero_stage, work, work.parameters / units)
        row = _memory_row(formulas.model_state_bytes(self.zero_stage, work), transient)
        row["bytes_sent_per_step"] = formulas.bytes_sent_per_step(self.zero_stage, work)
        if speeds := self.speeds:
            bandwidth = speeds.bandwidth_among(self.ranks, self.ranks)
            row["compute_seconds"] = self.examples / speeds.samples_per_second
            row["communication_seconds"] = formulas.communication_seconds(
                self.zero_stage, work, units or 1, bandwidth, speeds.latency
            )
            row["step_seconds"] = row["compute_seconds"] + row["communication_seconds"]
        return row


class MeshStepCost(StepCost):
    """For a model that is cut into these pipeline `stages`."""

    def __init__(
        self,
        settings: Settings,
        ranks: int,
        zero_stage: str,
        speeds: Speeds | None,
        stages: list[StageShare],
        schedule: TimedSchedule,
        shape: ModelShape | None,
    ) -> None:
        super().__init__(settings, ranks, zero_stage, speeds)
        self._stages, self._schedule, self._shape = stages, schedule, shape
        self._own = [
            [s for s, home in enumerate(schedule.stage_ranks) if home == r] for r in range(schedule.ranks)
        ]
        self._in_passes = [self._traffic_in_passes(number) for number in range(len(stages))]

    def row(self) -> Row:
        """Each figure is the most on any rank."""
        settings, stages = self.settings, self._stages
        # Gradients that wait for W take memory, but are no activations.
        activations = tuple((stage.activations.kept, stage.late_inputs) for stage in stages)
        in_all = tuple((stage.activations.kept, stage.late_inputs + stage.late_gradients) for stage in stages)
        peaks = zip(
            *(self._schedule.most_kept(self.rounds, kept) for kept in (activations, in_all)), strict=True
        )
        by_rank = [self._of_rank(rank, kept, more - kept) for rank, (kept, more) in enumerate(peaks)]
        row = _most(by_rank)
        row["mesh"] = {"data": self.replicas, "pipeline": settings.pp_size, "tensor": settings.tp_size}
        further = {"context": settings.cp_size, "experts": settings.ep_size}
        row["mesh"] |= {axis: size for axis, size in further.items() if size > 1}
        row["micro_batch_size"] = self.micro_batch
        if self.speeds:
            slowest = max(by_rank, key=lambda rank: rank["step_seconds"])
            row |= {
                key: slowest[key] for key in ("compute_seconds", "communication_seconds", "seconds_by_group")
            }
            times = self._pass_times()
            busiest = self.rounds * max(sum(sum(times[stage]) for stage in own) for own in self._own)
            row["bubble_seconds"] = (
                max(self._schedule.seconds(self.rounds, times) - busiest, 0.0) if times[1:] else 0.0
            )
            row["step_seconds"] += row["bubble_seconds"]
        return row | {"pipeline_stages": by_rank} if len(by_rank) > 1 else row

    def timeline(self) -> Timeline:
        return self._schedule.timeline(self.rounds, self._pass_times())

    def _pass_times(self) -> tuple[PassTimes, ...]:
        """F, B and W take one product each, and B another if it recomputes. Without speeds, in shares of the work."""
        times, products = [], 3 + self.settings.recompute
        for stage, traffic in zip(self._stages, self._in_passes, strict=True):
            product = (
                self._compute_seconds(stage.work) / self.rounds if self.speeds else stage.work
            ) / products
            waiting = sum(self._seconds(traffic).values()) / self.rounds / 2
            times.append(PassTimes(product + waiting, product * (products - 2) + waiting, product))
        return tuple(times)

    def _of_rank(self, rank: int, most_kept: float, late_gradients: float) -> Row:
        settings, stages = self.settings, [self._stages[number] for number in self._own[rank]]
        state, traffic, transient = self._of_units(stages)
        size = self.micro_batch / settings.cp_size  # In whole examples.
        if self._shape and settings.cp_size > 1 and any(stage.attentions for stage in stages):
            # Keys and values, their gradients, and what arrives; beside a unit's buffers at ZeRO-2 and 3.
            ring = 3 * self._keys_and_values(self._shape) * settings.master_dtype.itemsize * size
            beside = {"zero2": 1 / (2 - 1 / self._sharding), "zero3": 1}.get(self.zero_stage, 0)
            transient = max(transient, ring + beside * transient)
        row = _memory_row(state, max(transient, *(stage.scratch_bytes * size for stage in stages)))
        memory, all_kept = row["memory_bytes"], sum(stage.activations.kept for stage in stages)
        memory["activations"] = min(most_kept * size, all_kept * self.examples / settings.cp_size)
        memory["peak_with_activations"] = memory["peak"] + memory["activations"]
        row["recomputed_bytes"] = max(stage.activations.recomputed for stage in stages) * size
        logits = sum(stage.logits_bytes for stage in stages) * size
        row["needed_bytes"] += (
            memory["activations"] + row["recomputed_bytes"] + logits + late_gradients * size
        )
        row["most_in_flight"] = self._schedule.held(self.rounds)[rank]

        for number in self._own[rank]:
            for group, more in self._in_passes[number].items():
                traffic[group] += more
        tied = sum(stage.tied for stage in stages) * settings.storage_dtype.itemsize
        traffic["pipeline"][0] += tied / (self._sharding if formulas.SHARDED[self.zero_stage] else 1)
        traffic["tensor"][0] += sum(stage.gathered_bytes for stage in stages)
        row["bytes_sent_by_group"] = {group: float(sent) for group, (sent, _) in traffic.items()}
        row["bytes_sent_per_step"] = sum(row["bytes_sent_by_group"].values())
        if self.speeds:
            row["seconds_by_group"] = self._seconds(traffic)
            row["compute_seconds"] = self._compute_seconds(sum(stage.work for stage in stages))
            row["communication_seconds"] = sum(row["seconds_by_group"].values())
            row["step_seconds"] = row["compute_seconds"] + row["communication_seconds"]
        return row

    @property
    def _sharding(self) -> int:
        """The ranks that have the same weights."""
        return self.replicas * self.settings.cp_size

    def _of_units(self, stages: list[StageShare]) -> tuple[dict[str, float], Traffic, float]:
        """The model state by kind, the ZeRO stage's traffic, and its transient buffers."""
        state, traffic, stage, x = dict[str, float](), _no_traffic(), self.zero_stage, self.settings.ep_size
        largest = [0.0, 0.0]
        for of_experts in (False, True):
            units = Counter(
                unit for each in stages for unit in (each.expert_units if of_experts else each.units)
            )
            for unit, count in units.items():
                work = self._sharded(unit, x if of_experts else 1)
                for kind, size in formulas.model_state_bytes(stage, work).items():
                    state[kind] = state.get(kind, 0) + count * size
                group = "expert_replicas" if of_experts and x > 1 else "data"
                sent, passes = self._zero_traffic(work, of_experts)
                traffic[group] += count * sent, count * passes * (work.ranks - 1)
                largest[of_experts] = max(largest[of_experts], _transient_bytes(stage, work))
        # A block's experts run inside it, so ZeRO-2 and 3 hold the buffers of both.
        return state, traffic, sum(largest) if "gradients" in formulas.SHARDED[stage] else max(largest)

    def _sharded(self, unit: Workload, shared_by: int) -> Workload:
        """Experts that X ranks share have 1/X of the replicas, and get a micro-batch from each of the X."""
        ranks = self._sharding // shared_by
        trained, frozen = (
            padded_size(int(n) // shared_by, ranks) if n else 0 for n in (unit.parameters, unit.frozen)
        )
        gathered = unit.gathered * trained / max(unit.parameters, 1)
        work = replace(unit, parameters=trained, frozen=frozen, gathered=gathered, ranks=ranks)
        return replace(work, rounds=self.rounds * shared_by, exact=self.settings.exact)

    def _zero_traffic(self, work: Workload, of_experts: bool) -> tuple[float, int]:
        """Bytes and passes. A W pass repeats the collectives of B, and recomputed experts are gathered once more."""
        sharded, stored = formulas.SHARDED[self.zero_stage], self.settings.storage_dtype.itemsize
        is_split = self._schedule.has_weight_passes and not of_experts
        gathers = (
            ("parameters" in sharded) * work.rounds * (is_split or (of_experts and self.settings.recompute))
        )
        reductions = ("gradients" in sharded or work.exact) * work.rounds * is_split
        more = (gathers * (work.parameters + work.frozen) + reductions * work.parameters) * stored
        sent = formulas.bytes_sent_per_step(self.zero_stage, work) + more * (work.ranks - 1) / work.ranks
        return sent, formulas.passes_per_step(self.zero_stage, work) + gathers + reductions

    def _traffic_in_passes(self, number: int) -> Traffic:
        """What a pipeline stage's passes send in a step, to all groups but the replicas."""
        settings, stage, shape = self.settings, self._stages[number], self._shape
        examples, forwards, traffic = self.examples / settings.cp_size, 1 + settings.recompute, _no_traffic()

        def add(group: str, bytes_per_example: float, messages_per_round: float) -> None:
            traffic[group] += bytes_per_example * examples, messages_per_round * self.rounds

        crossings = [False, *(a != b for a, b in pairwise(self._schedule.stage_ranks)), False]
        back, on = crossings[number : number + 2]
        add("pipeline", back * stage.input_bytes + on * stage.output_bytes, back + on)
        add("tensor", stage.tensor_bytes, 2 * (settings.tp_size - 1) * stage.tensor_sums)
        if shape and settings.cp_size > 1:
            blocks = settings.context_blocks or settings.cp_size
            values = self._keys_and_values(shape) * stage.attentions
            ring = formulas.ring_bytes(values, blocks, settings.precision, settings.recompute)
            add("context", ring * settings.cp_size, stage.attentions * ((forwards + 2) * (blocks - 1) + 1))
        if shape and (x := settings.ep_size) > 1:  # If the load is even.
            exchanges = 2 * (forwards + 1) * len(stage.expert_units)
            values = shape.active_experts * shape.context * shape.width * (x - 1) / x
            add("experts", exchanges * values * settings.storage_dtype.itemsize, exchanges * (x - 1))
        return traffic

    def _keys_and_values(self, shape: ModelShape) -> float:
        """Elements in one block, for a whole window and a tensor rank's heads."""
        return 2 * shape.context * shape.kv_heads * shape.head_dim / self.settings.tp_size

    def _compute_seconds(self, work: float) -> float:
        assert self.speeds
        return work * self.examples / self.settings.cp_size / self.speeds.samples_per_second

    def _seconds(self, traffic: Traffic) -> dict[str, float]:
        if not (speeds := self.speeds):
            return {}
        t, c = self.settings.tp_size, self.settings.cp_size
        spans = {
            "tensor": t,
            "context": t * c,
            "experts": t * c * self.settings.ep_size,
            "pipeline": self.ranks,
        }
        seconds = {}
        for group, (sent, messages) in traffic.items():
            bandwidth = speeds.bandwidth_among(spans.get(group, t * self._sharding), self.ranks)
            seconds[group] = float(messages * speeds.latency + sent / bandwidth)
        return seconds


def _no_traffic() -> Traffic:
    return defaultdict(lambda: np.zeros(2))


def _transient_bytes(stage: str, work: Workload) -> float:
    """Of one unit. ZeRO-3 gathers its frozen weights too, and Muon's update whole tensors."""
    frozen = work.frozen * formulas.STORAGE_BYTES[work.precision] * ("parameters" in formulas.SHARDED[stage])
    is_shared = bool(formulas.SHARDED[stage]) and work.ranks > 1
    update = work.gathered * max(formulas.STORAGE_BYTES[work.precision], 4) * is_shared
    return max(formulas.transient_bytes(stage, work, work.parameters) + frozen, update)


def _memory_row(state: dict[str, float], transient: float | None) -> Row:
    total = sum(state.values())
    buffers = {} if transient is None else {"transient": transient, "peak": total + transient}
    return {
        "model_state_bytes": total,
        "memory_bytes": state | buffers,
        "needed_bytes": total + (transient or 0),
    }


def _most(rows: list[Row]) -> Row:
    keys = {key: value for row in rows for key, value in row.items()}
    return {
        key: _most([row[key] for row in rows])
        if isinstance(value, dict)
        else max(row.get(key, 0) for row in rows)
        for key, value in keys.items()
    }

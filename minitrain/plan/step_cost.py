"""One step of minitrain's own training on a mesh: what each pipeline rank holds and sends, and how long it takes."""

from itertools import pairwise

from minitrain.meter import formulas
from minitrain.plan.rank_share import StageShare
from minitrain.plan.rows import Row, memory_row
from minitrain.plan.shape import ModelShape
from minitrain.plan.simulator import PassTimes, Timeline
from minitrain.plan.speeds import Speeds, busiest_examples
from minitrain.plan.timed_schedule import TimedSchedule
from minitrain.plan.zero_cost import Traffic, no_traffic, zero_cost
from minitrain.train.from_settings import rounds
from minitrain.train.settings import Settings


class StepCost:
    """At one ZeRO stage, for a model that is cut into these pipeline `stages`, as the busiest replica has it."""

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
        self.settings, self.ranks, self.zero_stage, self.speeds = settings, ranks, zero_stage, speeds
        self.replicas, self.rounds = settings.replicas_on(ranks), rounds(settings, ranks)
        self.micro_batch = min(settings.micro_batch_on(ranks), settings.batch_size)
        self.examples = busiest_examples(settings, ranks)
        self._sharding = self.replicas * settings.cp_size  # The ranks that have the same weights.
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
        kept, more = (self._schedule.most_kept(self.rounds, sizes) for sizes in (activations, in_all))
        by_rank = [self._of_rank(r, kept[r], more[r] - kept[r]) for r in range(settings.pp_size)]
        row = _most(by_rank)
        row["mesh"] = {"data": self.replicas, "pipeline": settings.pp_size, "tensor": settings.tp_size}
        further = {"context": settings.cp_size, "experts": settings.ep_size}
        row["mesh"] |= {axis: size for axis, size in further.items() if size > 1}
        row["micro_batch_size"] = self.micro_batch
        if self.speeds:
            slowest = max(by_rank, key=lambda rank: rank["step_seconds"])
            for key in ("compute_seconds", "communication_seconds", "seconds_by_group"):
                row[key] = slowest[key]
            times = self._pass_times()
            busiest = self.rounds * max(sum(sum(times[stage]) for stage in own) for own in self._own)
            idle = self._schedule.seconds(self.rounds, times) - busiest if settings.pp_size > 1 else 0.0
            row["bubble_seconds"] = max(idle, 0.0)
            row["step_seconds"] += row["bubble_seconds"]
        return row | {"pipeline_stages": by_rank} if len(by_rank) > 1 else row

    def timeline(self) -> Timeline:
        return self._schedule.timeline(self.rounds, self._pass_times())

    def _pass_times(self) -> tuple[PassTimes, ...]:
        """F, B and W take one product each, and B another if it recomputes. Without speeds, in shares of the work."""
        times, products = [], 3 + self.settings.recompute
        for stage, traffic in zip(self._stages, self._in_passes, strict=True):
            compute = self._compute_seconds(stage.work) / self.rounds if self.speeds else stage.work
            product = compute / products
            waiting = sum(self._seconds(traffic).values()) / self.rounds / 2
            times.append(PassTimes(product + waiting, product * (products - 2) + waiting, product))
        return tuple(times)

    def _of_rank(self, rank: int, most_kept: float, late_gradients: float) -> Row:
        settings, stages = self.settings, [self._stages[number] for number in self._own[rank]]
        is_split = self._schedule.has_weight_passes
        state, traffic, transient = zero_cost(stages, self.zero_stage, settings, self.ranks, is_split)
        size = self.micro_batch / settings.cp_size  # In whole examples.
        if self._shape and settings.cp_size > 1 and any(stage.attentions for stage in stages):
            # Keys and values, their gradients, and what arrives; beside a unit's buffers at ZeRO-2 and 3.
            ring = 3 * self._keys_and_values(self._shape) * settings.master_dtype.itemsize * size
            beside = {"zero2": 1 / (2 - 1 / self._sharding), "zero3": 1}.get(self.zero_stage, 0)
            transient = max(transient, ring + beside * transient)
        row = memory_row(state, max(transient, *(stage.scratch_bytes * size for stage in stages)))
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

    def _traffic_in_passes(self, number: int) -> Traffic:
        """What a pipeline stage's passes send in a step, to all groups but the replicas."""
        settings, stage, shape = self.settings, self._stages[number], self._shape
        examples, forwards, traffic = self.examples / settings.cp_size, 1 + settings.recompute, no_traffic()

        def add(group: str, bytes_per_example: float, messages_per_round: float) -> None:
            traffic[group] += bytes_per_example * examples, messages_per_round * self.rounds

        crossings = [False, *(a != b for a, b in pairwise(self._schedule.stage_ranks)), False]
        back, on = crossings[number : number + 2]
        add("pipeline", back * stage.input_bytes + on * stage.output_bytes, back + on)
        add("tensor", stage.tensor_bytes, 2 * (settings.tp_size - 1) * stage.tensor_sums)
        if shape and settings.cp_size > 1:
            blocks = settings.block_count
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
        t, c, x = self.settings.tp_size, self.settings.cp_size, self.settings.ep_size
        spans = {"tensor": t, "context": t * c, "experts": t * c * x, "pipeline": self.ranks}
        seconds = {}
        for group, (sent, messages) in traffic.items():
            bandwidth = speeds.bandwidth_among(spans.get(group, t * self._sharding), self.ranks)
            seconds[group] = float(messages * speeds.latency + sent / bandwidth)
        return seconds


def _most(rows: list[Row]) -> Row:
    keys = {key: value for row in rows for key, value in row.items()}
    return {
        key: _most([row[key] for row in rows])
        if isinstance(value, dict)
        else max(row.get(key, 0) for row in rows)
        for key, value in keys.items()
    }

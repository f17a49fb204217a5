"""One training step on a GPU cluster: the blocks' costs, dealt to pipeline stages and timed under a schedule."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from minitrain.engine.scheduling import ScheduleSource, schedule_name
from minitrain.errors import UsageError
from minitrain.meter import formulas
from minitrain.nn.arrays import Array
from minitrain.plan.gpu.blocks import CAUSES, PieceCost, block_cost, embedding_cost, head_cost
from minitrain.plan.gpu.cluster import Cluster
from minitrain.plan.gpu.strategy import Strategy, layers_by_stage
from minitrain.plan.rows import Row, in_whole_bytes, what_binds
from minitrain.plan.shape import ModelShape
from minitrain.plan.simulator import PassTimes, Timeline
from minitrain.plan.timed_schedule import timed_schedule

_UPDATE_BYTES = 28  # Adam reads a gradient, reads and writes 12 bytes of state, and writes a weight.


def predict_step(
    model: ModelShape, cluster: Cluster, strategy: Strategy, schedule: ScheduleSource = "1f1b"
) -> Row:
    """The figures that `minitrain plan --gpu --json` prints. `schedule` is a name, a function or a file."""
    return GpuStep(model, cluster, strategy, schedule).row()


class GpuStep:
    """Three kinds of piece make the model: the embedding, the blocks and the head. Arrays here go by that order."""

    def __init__(
        self, model: ModelShape, cluster: Cluster, strategy: Strategy, schedule: ScheduleSource = "1f1b"
    ) -> None:
        if fault := strategy.fault(model):
            raise UsageError(fault)
        self.model, self.cluster, self.strategy, self._source = model, cluster, strategy, schedule
        self.schedule = timed_schedule(schedule, strategy.pp_size, strategy.virtual_stages)
        self._sharded = formulas.SHARDED[strategy.zero_stage]
        self._pieces = [cost(model, cluster, strategy) for cost in (embedding_cost, block_cost, head_cost)]

        homes = self.schedule.stage_ranks
        self._in_stage = np.zeros((len(homes), 3))  # How many pieces of each kind.
        self._in_stage[:, 1] = layers_by_stage(model.layers, len(homes))
        self._in_stage[0, 0] = self._in_stage[-1, 2] = 1
        self._on_rank = np.zeros((strategy.pp_size, 3))
        np.add.at(self._on_rank, homes, self._in_stage)
        self._stored = self._on_rank.copy()  # The same, but tied weights on one rank count once.
        self._stored[homes[-1], 2] -= model.tied and homes[0] == homes[-1]

        self._gathers = np.array([self._gather_seconds(piece) for piece in self._pieces])
        self._seconds = np.array(
            [self._with_zero(p, g) for p, g in zip(self._pieces, self._gathers, strict=True)]
        )
        by_pass = self._in_stage @ self._seconds.sum(axis=2)
        # A pass begins by receiving its input, or its output's gradient, and the rank waits for that.
        receives = np.zeros_like(by_pass)
        receives[1:, 0] = receives[:-1, 1] = np.diff(homes) != 0
        by_pass += receives * self._message
        self._messages = np.bincount(homes, receives.sum(axis=1))  # By rank. It sends as many.
        self._times = tuple(map(PassTimes._make, by_pass.tolist()))

    @cached_property
    def needed_bytes(self) -> float:
        return float(np.sum(list(self._memory.values()), axis=0).max())

    @cached_property
    def least_seconds(self) -> float:
        """A bound that needs no simulation."""
        return self.schedule.least_seconds(self.strategy.micro_batches, self._times) + sum(self._ending)

    @cached_property
    def seconds(self) -> float:
        return self.schedule.seconds(self.strategy.micro_batches, self._times) + sum(self._ending)

    def timeline(self) -> Timeline:
        return self.schedule.timeline(self.strategy.micro_batches, self._times)

    def row(self) -> Row:
        model, strategy, m = self.model, self.strategy, self.strategy.micro_batches
        by_rank = m * self._on_rank @ self._seconds.sum(axis=1)
        receiving = m * self._message * self._messages
        busiest = (by_rank.sum(axis=1) + receiving).argmax()
        seconds = dict(zip(CAUSES, by_rank[busiest].tolist(), strict=True))
        seconds["pipeline"] = float(receiving[busiest])
        seconds["compute"] += self._ending[0]
        seconds["data"] += self._ending[1]
        bubble = max(self.seconds - sum(seconds.values()), 0.0) if strategy.pp_size > 1 else 0.0
        compute, fullest = seconds.pop("compute"), int(np.sum(list(self._memory.values()), axis=0).argmax())
        memory = {kind: float(by_rank[fullest]) for kind, by_rank in self._memory.items()}
        tokens_per_second, sent = strategy.batch_size * model.context / self.seconds, self._sent()
        row = {
            "stage": strategy.zero_stage,
            "ranks": strategy.ranks,
            "parameters": model.parameters,
            "mesh": {
                "data": strategy.replicas,
                "pipeline": strategy.pp_size,
                "tensor": strategy.tp_size,
                "context": strategy.cp_size,
                "experts": strategy.ep_size,
            },
            "schedule": schedule_name(self._source),
            "virtual_stages": len(self._in_stage) // strategy.pp_size,
            "batch_size": strategy.batch_size,
            "micro_batch_size": strategy.micro_batch_size,
            "most_in_flight": max(self.schedule.held(m)),
            "model_state_bytes": memory["parameters"] + memory["gradients"] + memory["optimizer"],
            "memory_bytes": memory,
            "needed_bytes": self.needed_bytes,
            "fits": self.needed_bytes <= self.cluster.memory,
            "bytes_sent_by_group": sent,
            "bytes_sent_per_step": sum(sent.values()),
            "compute_seconds": compute,
            "communication_seconds": sum(seconds.values()),
            "seconds_by_group": seconds,
            "bubble_seconds": bubble,
            "step_seconds": self.seconds,
            "tokens_per_second": tokens_per_second,
            "mfu": tokens_per_second * model.flops_per_token / (strategy.ranks * self.cluster.peak_flops),
        }
        return in_whole_bytes(row | {"bound_by": what_binds(row)})

    def _groups(self, piece: PieceCost) -> list[tuple[formulas.Workload, int]]:
        """The ranks that have the same weights, with their stride: one group for the experts, and one for the rest."""
        strategy, ranks = self.strategy, self.strategy.replicas * self.strategy.cp_size
        work = formulas.Workload(piece.weights, ranks, "bf16", rounds=strategy.micro_batches)
        of_experts = replace(work, parameters=piece.expert_weights, ranks=ranks // strategy.ep_size)
        groups = [(work, strategy.tp_size), (of_experts, strategy.tp_size * strategy.ep_size)]
        return groups if piece.expert_weights else groups[:1]

    def _gather_seconds(self, piece: PieceCost) -> float:
        """Of one all-gather of a piece's weights, or one reduce-scatter of its gradients."""
        return sum(
            self.cluster.ring_seconds(2 * w.parameters, w.ranks, stride, not self._sharded)
            for w, stride in self._groups(piece)
        )

    def _with_zero(self, piece: PieceCost, gather: float) -> Array:
        """ZeRO-2 and 3 communicate in every pass, during a neighbouring block's work. Only the excess costs time."""
        seconds, gathers = piece.seconds.copy(), "parameters" in self._sharded
        backward = gathers + ("gradients" in self._sharded)
        seconds[0, -1] = max(gathers * gather - seconds[0].sum(), 0)
        seconds[1, -1] = max(backward * gather - seconds[1:].sum(), 0)
        return seconds

    @cached_property
    def _ending(self) -> tuple[float, float]:
        """What a step takes once, on the slowest rank: the update, and the replicas' traffic that nothing hides.

        A reduction overlaps the last backward pass, and the gather of updated weights the next forward pass.
        """
        shares = [sum(self._updated(work) for work, _ in self._groups(piece)) for piece in self._pieces]
        update = (self._stored @ shares).max() * _UPDATE_BYTES / self.cluster.memory_bandwidth
        one_pass, gather = self._on_rank @ self._seconds.sum(axis=2), self._stored @ self._gathers
        forward, backward = one_pass[:, 0], one_pass[:, 1:].sum(axis=1)
        excess = {
            "ddp": 2 * gather - backward,
            "zero1": np.maximum(gather - backward, 0) + np.maximum(gather - forward, 0),
            "zero2": gather - forward,
            "zero3": np.zeros(1),
        }[self.strategy.zero_stage]
        # The first block's gather and its reduction have no work beside them.
        return float(update), float(max(excess.max(), 2 * self._gathers[1]))

    def _updated(self, work: formulas.Workload) -> float:
        return work.parameters / (work.ranks if self._sharded else 1)

    @cached_property
    def _stream_bytes(self) -> float:
        """Each rank of a tensor group sends its share of a pipeline stage's output."""
        strategy = self.strategy
        values = strategy.micro_batch_size * self.model.context * self.model.width
        return 2 * values / (strategy.cp_size * strategy.tp_size)

    @cached_property
    def _message(self) -> float:
        strategy, t, p = self.strategy, self.strategy.tp_size, self.strategy.pp_size
        sending = self.cluster.send_seconds(self._stream_bytes, p, strategy.ranks // p)
        gather = 0 if strategy.sequence_parallel else self.cluster.ring_seconds(t * self._stream_bytes, t, 1)
        return sending + gather

    @cached_property
    def _memory(self) -> dict[str, Array]:
        """Bytes by kind and pipeline rank."""
        stage, pieces, homes = self.strategy.zero_stage, self._pieces, self.schedule.stage_ranks
        state = [
            [formulas.model_state_bytes(stage, work) for work, _ in self._groups(piece)] for piece in pieces
        ]
        memory = {kind: self._stored @ [sum(s[kind] for s in each) for each in state] for kind in state[0][0]}
        # A piece's gradients before they are reduced and, at ZeRO-3, its weights and the next piece's.
        copies = ("gradients" in self._sharded) + 2 * ("parameters" in self._sharded)
        whole = [2 * copies * (piece.weights + piece.expert_weights) for piece in pieces]
        memory["transient"] = ((self._on_rank > 0) * whole).max(axis=1)
        held = np.array(self.schedule.held(self.strategy.micro_batches))
        memory["activations"] = held * self._on_rank[:, 1] * pieces[1].kept + pieces[1].passing
        # The logits are gone after B, but the last stage of GPipe runs every F first.
        logits_by_stage = (*[(0, 0)] * (len(homes) - 1), (1, 0))  # Kept from F to B, and from B to W.
        awaiting_loss = self.schedule.most_kept(self.strategy.micro_batches, logits_by_stage)
        memory["activations"] += pieces[2].kept * np.array(awaiting_loss)
        return memory

    def _sent(self) -> dict[str, float]:
        """Bytes in a step by group, each the most of any rank."""
        stage, m = self.strategy.zero_stage, self.strategy.micro_batches
        data = [sum(formulas.bytes_sent_per_step(stage, w) for w, _ in self._groups(p)) for p in self._pieces]
        sent = {
            "data": float((self._stored @ data).max()),
            "pipeline": m * self._stream_bytes * float(self._messages.max()),
        }
        for group in ("tensor", "context", "experts"):
            sent[group] = m * float((self._on_rank @ [p.sent.get(group, 0) for p in self._pieces]).max())
        return sent

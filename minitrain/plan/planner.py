"""What minitrain's runs would cost over rank counts and meshes. No model is allocated, and MPI is not started."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from minitrain.engine.placement import fitting_meshes, most_stages
from minitrain.engine.scheduling import schedule_name
from minitrain.meter import formulas
from minitrain.plan.any_model import AnyModel
from minitrain.plan.rank_share import ModelShares
from minitrain.plan.rows import Row, in_whole_bytes, what_binds
from minitrain.plan.simulator import Timeline
from minitrain.plan.speeds import Speeds
from minitrain.plan.step_cost import StepCost
from minitrain.plan.timed_schedule import TimedSchedule, timed_schedule
from minitrain.train.batch_statistics import has_batch_statistics
from minitrain.train.settings import Settings

MOST_TENSOR_RANKS = 1024
_EVERY_COUNT_UP_TO = 1024


@dataclass(frozen=True)
class Planner:
    model: AnyModel | ModelShares
    settings: Settings
    per_rank_batch_size: int | None = None  # If set, the global batch grows with the number of replicas.
    memory: int | None = None  # Bytes per rank.
    speeds: Speeds | None = None

    def costs(self, ranks: int) -> list[Row]:
        """One row for each ZeRO stage."""
        return [self._row(ranks, self.settings, stage) for stage in formulas.SHARDED]

    def meshes(self, ranks: int) -> list[Row]:
        """Every mesh and ZeRO stage, each with its best micro-batch size. Those that fit come first, fastest first."""
        rows, given = [], self.settings.micro_batch_size
        for mesh in self._meshes(ranks):
            share = -(-mesh.batch_size // mesh.replicas_on(ranks))
            halvings = sorted({-(-share // 2**n) for n in range(share.bit_length() + 1)}, reverse=True)
            sized = [replace(mesh, micro_batch_size=size) for size in ([given] if given else halvings)]
            is_alone = mesh.tp_size * mesh.pp_size == ranks  # Then there is nothing to shard.
            for stage in ["ddp"] if is_alone else formulas.SHARDED:
                rows.append(min((self._row(ranks, each, stage) for each in sized), key=_merit))
        return sorted(rows, key=_merit)

    def timeline(self, row: Row) -> Timeline:
        t, p = row["mesh"]["tensor"], row["mesh"]["pipeline"]
        slices, size = self.settings.slices or t, row["micro_batch_size"]
        settings = replace(self.settings, tp_size=t, pp_size=p, slices=slices, micro_batch_size=size)
        return self._on_mesh(row["ranks"], self._completed(settings, row["ranks"]), row["stage"]).timeline()

    def communication_bound_from(self, most_ranks: int) -> dict[str, int | None]:
        """By ZeRO stage, the fewest ranks at which communication takes longer than compute, up to `most_ranks`.

        Rounds of micro-batches come and go as N grows, so there is no bisecting. Past 1,024, N doubles.
        """
        found: dict[str, int | None] = dict.fromkeys(formulas.SHARDED)
        replica = self.settings.mesh_ranks
        ranks = replica if replica == 1 else 0
        while ranks < most_ranks and None in found.values():
            ranks = ranks + replica if ranks < _EVERY_COUNT_UP_TO else min(2 * ranks, most_ranks)
            for row in self.costs(ranks):
                if found[row["stage"]] is None and row["communication_seconds"] > row["compute_seconds"]:
                    found[row["stage"]] = ranks
        return found

    def _meshes(self, ranks: int) -> Iterator[Settings]:
        """Every T and P, at the given sizes of the context and expert groups."""
        assert isinstance(self.model, ModelShares)
        model, settings = self.model.model, self.settings
        stages = most_stages(model, settings.bucket_elements, settings.exact)
        for t, p in fitting_meshes(model, ranks // (settings.cp_size * settings.ep_size), stages):
            if t <= MOST_TENSOR_RANKS and (t == 1 or self.model.splits(t)):
                mesh = replace(settings, tp_size=t, pp_size=p, slices=t)
                if len(schedule_of(mesh).stage_ranks) <= stages:
                    yield mesh

    def _completed(self, settings: Settings, ranks: int) -> Settings:
        """With the batch and the micro-batch that training would have."""
        replicas = settings.replicas_on(ranks)
        if self.per_rank_batch_size:
            settings = replace(settings, batch_size=self.per_rank_batch_size * replicas)
        is_open = settings.pp_size > 1 and not settings.micro_batch_size
        if is_open and isinstance(self.model, ModelShares) and has_batch_statistics(self.model.model):
            settings = replace(settings, micro_batch_size=-(-settings.batch_size // replicas))
        return settings

    def _on_mesh(self, ranks: int, settings: Settings, stage: str) -> StepCost:
        assert isinstance(self.model, ModelShares)
        schedule = schedule_of(settings)
        stages = self.model.on(settings.tp_size, tuple(schedule.stage_ranks), settings.slice_count)
        return StepCost(settings, ranks, stage, self.speeds, stages, schedule, self.model.outline.shape)

    def _row(self, ranks: int, settings: Settings, stage: str) -> Row:
        settings = self._completed(settings, ranks)
        row: Row = {"stage": stage, "ranks": ranks, "parameters": self.model.parameters}
        if isinstance(self.model, ModelShares):
            row |= self._on_mesh(ranks, settings, stage).row()
            row["schedule"] = schedule_name(settings.pipeline)
            row["virtual_stages"] = len(schedule_of(settings).stage_ranks) // settings.pp_size
            growing = row["model_state_bytes"]
        else:
            row |= self.model.row(settings, ranks, stage, self.speeds)
            growing = row["needed_bytes"]  # So many units of a larger model are larger too.
        if self.memory is not None:
            row["fits"] = row["needed_bytes"] <= self.memory
            row["largest_parameters"] = int(self.memory * self.model.parameters / growing)
        if self.speeds and isinstance(self.model, ModelShares):
            row["bound_by"] = what_binds(row)
            if shape := self.model.outline.shape:
                row["tokens_per_second"] = settings.batch_size * shape.context / row["step_seconds"]
        return in_whole_bytes(row)


def schedule_of(settings: Settings) -> TimedSchedule:
    return timed_schedule(settings.pipeline, settings.pp_size, settings.virtual_stages)


def _merit(row: Row) -> tuple[float, ...]:
    """Lower is better. Without speeds, the least traffic has to stand for the shortest step."""
    if not row.get("fits", True):
        return 1, row["needed_bytes"]
    return 0, float(f"{row.get('step_seconds', row['bytes_sent_per_step']):.9g}")

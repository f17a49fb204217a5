"""What runs would cost over rank counts and meshes. The model is never allocated, and MPI is not started."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from minitrain.engine.placement import fitting_meshes, most_stages
from minitrain.meter import formulas
from minitrain.plan.rank_share import Parts
from minitrain.plan.step_cost import Row, Speeds, StepCost
from minitrain.train import from_settings
from minitrain.train.settings import Settings

MOST_TENSOR_RANKS = 1024
_EVERY_COUNT_UP_TO = 1024


@dataclass(frozen=True)
class AnyModel:
    """One of which only the size is known, and perhaps into how many equal units it is cut."""

    parameters: int
    units: int | None = None


@dataclass(frozen=True)
class Planner:
    model: AnyModel | Parts
    settings: Settings
    per_rank_batch_size: int | None = None  # If set, the global batch grows with the number of replicas.
    memory: int | None = None  # Bytes a rank.
    speeds: Speeds | None = None

    def costs(self, ranks: int) -> list[Row]:
        """One row for each stage."""
        return self._rows(ranks, self.settings, formulas.SHARDED)

    def meshes(self, ranks: int) -> list[Row]:
        """Every mesh and stage, each with its best micro-batch size. Those that fit come first, fastest first."""
        assert isinstance(self.model, Parts)
        model, settings = self.model.model, self.settings
        rows: list[Row] = []
        for t, p in fitting_meshes(
            model, ranks, most_stages(model, self.model.bucket_elements, settings.exact)
        ):
            if t > MOST_TENSOR_RANKS or (t > 1 and not self.model.splits(t)):
                continue
            mesh = replace(settings, tp_size=t, pp_size=p, slices=t)
            share = -(-settings.batch_size // mesh.replicas_on(ranks))
            halvings = {-(-share // 2**n) for n in range(share.bit_length() + 1)}
            sizes = (
                [settings.micro_batch_size] if settings.micro_batch_size else sorted(halvings, reverse=True)
            )
            stages = formulas.SHARDED if t * p < ranks else ["ddp"]  # One replica has nothing to shard.
            by_size = [self._rows(ranks, replace(mesh, micro_batch_size=size), stages) for size in sizes]
            rows += [min(of_stage, key=_merit) for of_stage in zip(*by_size, strict=True)]
        return sorted(rows, key=_merit)

    def communication_bound_from(self, most_ranks: int) -> dict[str, int | None]:
        """By stage, the fewest ranks at which communication takes longer than compute, up to `most_ranks`.

        Rounds of micro-batches come and go as N grows, so there is no bisecting. Past 1,024, N doubles.
        """
        found: dict[str, int | None] = dict.fromkeys(formulas.SHARDED)
        replica = self.settings.tp_size * self.settings.pp_size
        ranks = replica if replica == 1 else 0
        while ranks < most_ranks and None in found.values():
            ranks = ranks + replica if ranks < _EVERY_COUNT_UP_TO else min(2 * ranks, most_ranks)
            for row in self.costs(ranks):
                if found[row["stage"]] is None and row["communication_seconds"] > row["compute_seconds"]:
                    found[row["stage"]] = ranks
        return found

    def _rows(self, ranks: int, settings: Settings, stages: Iterable[str]) -> list[Row]:
        if self.per_rank_batch_size:
            settings = replace(settings, batch_size=self.per_rank_batch_size * settings.replicas_on(ranks))
        step = StepCost(
            settings, ranks, from_settings.workload(settings, self.model.parameters, ranks), self.speeds
        )
        rows = []
        for stage in stages:
            row: Row = {"stage": stage, "ranks": ranks, "parameters": self.model.parameters}
            if isinstance(self.model, Parts):
                t, p = settings.tp_size, settings.pp_size
                row |= step.on_mesh(stage, self.model.on(t, p, settings.slice_count))
                growing = row["model_state_bytes"]
            else:
                units = self.model.units
                row |= step.data_parallel(
                    stage, step.work, units or 1, units and self.model.parameters / units
                )
                growing = row["needed_bytes"]  # So many units of a larger model are larger too.
            if self.memory is not None:
                row["fits"] = row["needed_bytes"] <= self.memory
                row["largest_parameters"] = int(self.memory * self.model.parameters / growing)
            rows.append(_in_whole_bytes(row))
        return rows


def _merit(row: Row) -> tuple[float, ...]:
    """Lower is better. Without speeds, the least traffic has to stand for the shortest step."""
    if not row.get("fits", True):
        return 1, row["needed_bytes"]
    return 0, float(f"{row.get('step_seconds', row['bytes_sent_per_step']):.9g}")


def _in_whole_bytes(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _in_whole_bytes(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_in_whole_bytes(item) for item in value]
    return round(value) if isinstance(value, float) and not key.endswith("_seconds") else value

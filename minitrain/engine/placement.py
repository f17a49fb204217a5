"""Which rank of a mesh holds which part of a model. This needs no MPI, so the planner can ask too."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from minitrain import nn
from minitrain.engine import balancing
from minitrain.engine.grouping import ChainLink, chain_of, group_links, parameters_of
from minitrain.engine.splitting import head_counts, split_model
from minitrain.nn.arrays import Array
from minitrain.nn.experts import expert_parameters
from minitrain.parallel.slicing import Slicing, SplitParameter


@dataclass(frozen=True)
class Placement:
    # The one that runs: the user's, or a copy whose parameters are one tensor-parallel rank's.
    model: nn.Layer
    groups: list[list[ChainLink]]  # One for each unit.
    stages: list[int]  # The pipeline stage of each group.
    stage_ranks: Sequence[int]  # The pipeline rank of each pipeline stage.
    ep_size: int = 1

    @property
    def ranks(self) -> list[int]:
        """The pipeline rank of each group."""
        return [self.stage_ranks[stage] for stage in self.stages]

    def groups_of(self, rank: int) -> list[list[ChainLink]]:
        return [group for group, its_rank in zip(self.groups, self.ranks, strict=True) if its_rank == rank]

    def unit_sizes(self, rank: int) -> list[int]:
        """Parameters in each of a pipeline rank's units, before ZeRO shards them."""
        return [self._size(group) for group in self.groups_of(rank)]

    def describe(self) -> dict[str, Any]:
        parameters = self.model.named_parameters()
        split = [name for name, parameter in parameters.items() if isinstance(parameter, SplitParameter)]
        stages: list[dict[str, Any]] = [{"layers": [], "parameters": 0, "rank": r} for r in self.stage_ranks]
        for group, stage in zip(self.groups, self.stages, strict=True):
            stages[stage]["layers"] += [link.name for link in group]
            stages[stage]["parameters"] += self._size(group)
        return {
            "stages": stages,
            "split": split,
            "replicated": sorted(set(parameters) - set(split), key=list(parameters).index),
        }

    def _size(self, group: list[ChainLink]) -> int:
        experts = sum(parameter.size for parameter in expert_parameters(*(link.layer for link in group)))
        return sum(parameter.size for parameter in parameters_of(group)) - experts + experts // self.ep_size


def place(
    model: nn.Layer,
    slicing: Slicing,
    stage_ranks: Sequence[int],
    bucket_elements: int,
    *,
    exact: bool = False,
    example: Array | None = None,
) -> Placement:
    """For a model that is prepared, and a mesh that passed `require_fit`.

    Units are grouped by the whole model's sizes, so that ties fall the same way on every mesh.
    """
    links = chain_of(model)
    groups = group_links(links, bucket_elements)
    stage_starts = [0]
    if len(stage_ranks) > 1:
        starts = balancing.possible_starts(groups, keep_ties=exact)
        stage_starts = balancing.balanced_starts(balancing.costs(links, example), starts, len(stage_ranks))
    if slicing.slices > 1:
        model = split_model(model, slicing)
        links = chain_of(model)
    edges = sorted({*stage_starts, *accumulate(map(len, groups))})
    pieces = [
        (links[start:stop], sum(start >= first for first in stage_starts) - 1)
        for start, stop in pairwise(edges)
    ]
    return Placement(model, [group for group, _ in pieces], [stage for _, stage in pieces], stage_ranks)


def most_stages(model: nn.Layer, bucket_elements: int, exact: bool) -> int:
    return 1 + len(balancing.possible_starts(group_links(chain_of(model), bucket_elements), keep_ties=exact))


def fitting_meshes(model: nn.Layer, ranks: int, stages: int) -> list[tuple[int, int]]:
    """Every (T, P) for so many ranks, if the model has at most `stages`."""
    heads = head_counts(model)
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    tensor_sizes = [size for size in sizes if all(count % size == 0 for count in heads)]
    return [(t, p) for t in tensor_sizes for p in sizes if p <= stages and ranks % (t * p) == 0]

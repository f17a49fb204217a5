"""Which rank of a stored run held which part of the model, and which tokens."""

from dataclasses import dataclass
from typing import Any

from minitrain.train.reporting.mesh_summary import (
    expert_range,
    layer_range,
    mesh_label,
    replicated_names,
    token_ranges,
)


@dataclass(frozen=True)
class PipelineStage:
    layers: str
    parameters: int  # On each of its ranks, before ZeRO shards them.
    pipeline_rank: int


class ModelMap:
    def __init__(self, config: dict[str, Any]) -> None:
        mesh, placement = {"context": 1, "experts": 1} | config["mesh"], config["placement"]
        sizes = {axis: int(mesh[axis]) for axis in ("data", "tensor", "pipeline", "context", "experts")}
        self.data, self.tensor, self.pipeline, self.context, self.experts = sizes.values()
        self.label = mesh_label(sizes)
        self.is_mesh = self.tensor * self.pipeline * self.context * self.experts > 1
        self.ranks_per_stage = self.data * self.context * self.tensor
        self.stages = [
            PipelineStage(str(layer_range(s["layers"])), int(s["parameters"]), int(s.get("rank", number)))
            for number, s in enumerate(placement["stages"])
        ]
        self.parameters = sum(stage.parameters for stage in self.stages)
        self.replicated = replicated_names(placement)
        self.window, self.expert_count = int(config.get("context") or 0), int(config.get("experts") or 0)
        if (
            min(self.parameters, *sizes.values()) < 1
            or self.ranks_per_stage * self.pipeline != config["ranks"]
            or len({stage.pipeline_rank for stage in self.stages}) != self.pipeline
        ):
            raise ValueError("the mesh does not match the ranks")

    def ranks_of(self, stage: int, tensor_rank: int) -> range:
        """Those that hold one part of the model."""
        first = self.stages[stage].pipeline_rank * self.ranks_per_stage
        return range(first + tensor_rank, first + self.ranks_per_stage, self.tensor)

    def tokens_of(self, rank: int) -> str:
        return token_ranges(rank // self.tensor % self.context, self.context, self.window)

    def experts_of(self, rank: int) -> str:
        expert_rank = rank // (self.tensor * self.context) % self.experts
        return expert_range(expert_rank, self.experts, self.expert_count)

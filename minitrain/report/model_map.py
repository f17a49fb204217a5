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


@dataclass(frozen=True)
class ModelMap:
    data: int
    tensor: int
    pipeline: int
    context: int
    experts: int
    stages: list[PipelineStage]
    replicated: str
    window: int | None
    expert_count: int | None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelMap":
        mesh, placement = {"context": 1, "experts": 1} | config["mesh"], config["placement"]
        stages = [
            PipelineStage(str(layer_range(s["layers"])), int(s["parameters"]), int(s.get("rank", number)))
            for number, s in enumerate(placement["stages"])
        ]
        sizes = {axis: int(mesh[axis]) for axis in ("data", "tensor", "pipeline", "context", "experts")}
        window, count = (int(config.get(name) or 0) or None for name in ("context", "experts"))
        layout = cls(
            **sizes, stages=stages, replicated=replicated_names(placement), window=window, expert_count=count
        )
        if (
            min(layout.parameters, *sizes.values()) < 1
            or layout.ranks_per_stage * layout.pipeline != config["ranks"]
            or len({stage.pipeline_rank for stage in stages}) != layout.pipeline
        ):
            raise ValueError("the mesh does not match the ranks")
        return layout

    @property
    def ranks_per_stage(self) -> int:
        return self.data * self.context * self.tensor

    @property
    def parameters(self) -> int:
        return sum(stage.parameters for stage in self.stages)

    @property
    def is_mesh(self) -> bool:
        return self.tensor * self.pipeline * self.context * self.experts > 1

    @property
    def label(self) -> str:
        return mesh_label(vars(self))

    def ranks_of(self, stage: int, tensor_rank: int) -> range:
        """Those that hold one part of the model."""
        first = self.stages[stage].pipeline_rank * self.ranks_per_stage
        return range(first + tensor_rank, first + self.ranks_per_stage, self.tensor)

    def tokens_of(self, rank: int) -> str:
        return token_ranges(rank // self.tensor % self.context, self.context, self.window)

    def experts_of(self, rank: int) -> str:
        return expert_range(
            rank // (self.tensor * self.context) % self.experts, self.experts, self.expert_count
        )

"""Which rank of a recorded run held which part of the model."""

from dataclasses import dataclass
from typing import Any

from minitrain.train.reporting.mesh_summary import layer_range, mesh_label, replicated_names


@dataclass(frozen=True)
class PipelineStage:
    layers: str
    parameters: int  # On each of its ranks, before ZeRO shards them.


@dataclass(frozen=True)
class Layout:
    data: int
    tensor: int
    stages: list[PipelineStage]
    replicated: str

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Layout":
        mesh, placement = config["mesh"], config["placement"]
        stages = [
            PipelineStage(str(layer_range(s["layers"])), int(s["parameters"])) for s in placement["stages"]
        ]
        layout = cls(int(mesh["data"]), int(mesh["tensor"]), stages, replicated_names(placement))
        sizes = layout.data, layout.tensor, layout.parameters
        if min(sizes) < 1 or layout.data * layout.tensor * layout.pipeline != config["ranks"]:
            raise ValueError("the mesh does not match the ranks")
        return layout

    @property
    def pipeline(self) -> int:
        return len(self.stages)

    @property
    def parameters(self) -> int:
        return sum(stage.parameters for stage in self.stages)

    @property
    def is_mesh(self) -> bool:
        return self.tensor * self.pipeline > 1

    @property
    def label(self) -> str:
        return mesh_label({"data": self.data, "tensor": self.tensor, "pipeline": self.pipeline})

    def ranks_of(self, stage: int, tensor_rank: int) -> range:
        """The replicas of one part."""
        each = self.data * self.tensor
        return range(stage * each + tensor_rank, (stage + 1) * each, self.tensor)

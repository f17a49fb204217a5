"""How a step is spread over the GPUs, and which kernels run it."""

from dataclasses import dataclass

from minitrain.errors import UsageError
from minitrain.plan.shape import ModelShape

ATTENTION = ("stored", "selective", "flash")


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """Neighbouring GPUs form a tensor group. Then come the context group, the replicas, and the pipeline."""

    batch_size: int  # Sequences in a step.
    micro_batch_size: int = 1
    replicas: int = 1
    tp_size: int = 1
    pp_size: int = 1
    cp_size: int = 1
    ep_size: int = 1  # So many of the replicas share the experts.
    virtual_stages: int | None = None
    zero_stage: str = "ddp"
    attention: str = "flash"  # "selective" stores no scores, and makes them again in the backward pass.
    recompute: bool = False
    sequence_parallel: bool = False

    @property
    def ranks(self) -> int:
        return self.replicas * self.tp_size * self.pp_size * self.cp_size

    @property
    def micro_batches(self) -> int:
        """Of the busiest replica."""
        return -(-self.batch_size // (self.replicas * self.micro_batch_size))

    def fault(self, model: ModelShape) -> str | None:
        """Why the model cannot be spread like this, if it cannot."""
        if model.heads % self.tp_size or model.kv_heads % self.tp_size:
            return f"--tp-size {self.tp_size} must divide the model's {model.kv_heads} key-value heads"
        if self.cp_size > 1 and model.context % (2 * self.cp_size):
            return f"--cp-size {self.cp_size} needs a context that is a multiple of {2 * self.cp_size}"
        if self.cp_size > 1 and self.attention != "flash":
            return "--cp-size needs --attention flash"
        if max(model.experts, 1) % self.ep_size or self.replicas % self.ep_size:
            return (
                f"--ep-size {self.ep_size} must divide the {model.experts} expert(s) and the "
                f"{self.replicas} replica(s)"
            )
        return None


def layers_by_stage(layers: int, stages: int) -> list[int]:
    """As equal as can be. The first and the last have the embedding and the head, so they get extra layers last."""
    if stages > layers + 2:
        raise UsageError(f"{layers} layers make at most {layers + 2} pipeline stages, not {stages}")
    each, extra = divmod(layers, stages)
    if extra == stages - 1:
        return [each + 1] * extra + [each]
    return [each + (1 <= stage <= extra) for stage in range(stages)]

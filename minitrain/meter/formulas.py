"""What each ZeRO stage should cost a rank, in theory (Rajbhandari et al., 2020, section 5)."""

from dataclasses import dataclass, replace

STORAGE_BYTES = {"fp64": 8, "fp32": 4, "fp16": 2, "bf16": 2}

# What each ZeRO stage divides among the ranks.
SHARDED = {
    "ddp": (),
    "zero1": ("optimizer",),
    "zero2": ("optimizer", "gradients"),
    "zero3": ("optimizer", "gradients", "parameters"),
}


@dataclass(frozen=True)
class Workload:
    parameters: float  # Ψ: those that are trained.
    ranks: int  # N
    precision: str = "fp32"
    optimizer_arrays: float = 2  # Adam's m and v. SGD has its velocity, and an EMA adds one.
    rounds: int = 1  # Micro-batches per rank in one step.
    exact: bool = False
    frozen: float = 0  # Further parameters, without gradients or optimiser state.
    gathered: float = 0  # Elements of gradients, weights and state that an update of whole tensors needs.
    backward_passes: int = 1  # Per micro-batch: 2 if a pipeline schedule separates B from W.
    # Under expert parallelism, the rank's own experts are counted here and not above: fewer ranks share them.
    experts: "Workload | None" = None

    def __post_init__(self) -> None:
        if isinstance(self.experts, dict):  # As summary.json has it.
            object.__setattr__(self, "experts", Workload(**self.experts))


def model_state_bytes(stage: str, work: Workload) -> dict[str, float]:
    """Bytes per rank of "parameters", "gradients" and "optimizer" state, just before the update."""
    stored = STORAGE_BYTES[work.precision]
    master_copy = 4 if stored == 2 else 0
    per_parameter = {
        "parameters": stored,
        "gradients": stored,
        "optimizer": master_copy + work.optimizer_arrays * max(stored, 4),
    }
    total = {
        kind: size * work.parameters / (work.ranks if kind in SHARDED[stage] else 1)
        for kind, size in per_parameter.items()
    }
    total["parameters"] += stored * work.frozen / (work.ranks if "parameters" in SHARDED[stage] else 1)
    total["parameters"] += master_copy * work.frozen / work.ranks
    if work.exact and "gradients" not in SHARDED[stage]:
        total["gradients"] += stored * work.parameters / work.ranks  # The accumulator of the ordered sum.
    if work.experts:
        total = {kind: total[kind] + size for kind, size in model_state_bytes(stage, work.experts).items()}
    return total


def transient_bytes(stage: str, work: Workload, largest_unit: float) -> float:
    """The most that temporary buffers hold at once, with ordered collectives and no overlap."""
    incoming = (work.ranks - 1) / work.ranks  # The other ranks' pieces, in a reduce-scatter.
    if "parameters" in SHARDED[stage]:
        units = 2.0  # A unit's gathered parameters and its gradient. The first are freed before reducing.
    elif "gradients" in SHARDED[stage]:
        units = 1 + incoming
    else:
        units = incoming
    return units * largest_unit * STORAGE_BYTES[work.precision]


def passes_per_step(stage: str, work: Workload) -> int:
    """How many times a step reduce-scatters or all-gathers the whole model. An all-reduce is one of each."""
    reductions = work.backward_passes * work.rounds if work.exact or "gradients" in SHARDED[stage] else 1
    gathers = (1 + work.backward_passes) * work.rounds if "parameters" in SHARDED[stage] else 1
    return reductions + gathers


def bytes_sent_per_step(stage: str, work: Workload) -> float:
    """Each pass sends Ψ(N − 1)/N elements from every rank."""
    stored = STORAGE_BYTES[work.precision]
    moved = passes_per_step(stage, work) * work.parameters * stored
    if "parameters" in SHARDED[stage]:
        moved += (1 + work.backward_passes) * work.rounds * work.frozen * stored
    if "optimizer" in SHARDED[stage]:
        moved += work.gathered * max(stored, 4)
    return moved * (work.ranks - 1) / work.ranks


def expert_replica_bytes(stage: str, work: Workload) -> float:
    """Per step, among the ranks that hold the same experts. Those run the micro-batches of X replicas each round."""
    if work.experts is None:
        return 0
    ep_size = work.ranks // work.experts.ranks
    return bytes_sent_per_step(stage, replace(work.experts, rounds=work.rounds * ep_size))


def expert_bytes(rows: float, ep_size: int, precision: str, recompute: bool = False) -> float:
    """For `rows` = k·tokens·width elements under an even load. They go there and back in each pass."""
    return 2 * (2 + recompute) * (ep_size - 1) / ep_size * rows * STORAGE_BYTES[precision]


def communication_seconds(stage: str, work: Workload, units: int, bandwidth: float, latency: float) -> float:
    """The α–β model: in each pass a rank sends N − 1 messages per unit, and each costs α + bytes/bandwidth."""
    messages = passes_per_step(stage, work) * units * (work.ranks - 1)
    return messages * latency + bytes_sent_per_step(stage, work) / bandwidth


def ring_bytes(keys_and_values: float, blocks: int, precision: str, recompute: bool = False) -> float:
    """What a context-parallel rank sends, for so many elements of keys and values in whole windows.

    A hop carries 1/K of them. They make K − 1 hops in each pass, and their gradients K. They travel in at least fp32.
    """
    hops = (2 + recompute) * (blocks - 1) + blocks
    return hops / blocks * keys_and_values * max(STORAGE_BYTES[precision], 4)


def ideal_bubble(schedule: str, ranks: int, virtual_stages: int, rounds: int) -> float | None:
    """How much of a step a pipeline waits, if F, B and W all take the same time. None for a schedule of one's own.

    It takes P − 1 passes to fill, and as many to drain. Some schedules make those passes shorter.
    """
    shorter = {"gpipe": 1, "1f1b": 1, "interleaved": virtual_stages, "zb-h1": 3}.get(schedule)
    return None if shorter is None else (ranks - 1) / (rounds * shorter + ranks - 1)

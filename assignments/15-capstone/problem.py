"""The model, the cluster and the rules. The grader has its own copy of this file."""

from dataclasses import dataclass

from minitrain.errors import UsageError
from minitrain.parallel.schedules import SCHEDULES, Schedule
from minitrain.plan.gpu.cluster import Cluster
from minitrain.plan.gpu.step import GpuStep
from minitrain.plan.gpu.strategy import Strategy
from minitrain.plan.shape import ModelShape

MODEL = ModelShape(
    is_llama=True,
    layers=80,
    width=8192,
    heads=64,
    kv_heads=8,
    head_dim=128,
    ffn_width=28672,
    vocabulary=32000,
    context=4096,
)
CLUSTER = Cluster(
    name="A100",
    peak_flops=312e12,
    memory=40e9,
    memory_bandwidth=2.0e12,
    local_bandwidth=300e9,
    network_bandwidth=6.25e9,
    ranks_per_machine=8,
    latency=5e-6,
    product_share=0.79,
    memory_traffic=3.0,
    local_share=0.59,
    flash_share=0.41,
)
GPUS, BATCH_SIZE = 64, 16

# Seconds per step.
GOOD_MESH = 2.90
BEST_BUILT_IN = 2.76  # No plan with a built-in schedule is this fast.
TARGET = 2.70


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that you may choose."""

    replicas: int = 1
    tp_size: int = 1
    cp_size: int = 1
    pp_size: int = 1
    zero_stage: str = (
        "ddp"  # Or "zero1", "zero2" or "zero3", over the replicas and the context ranks together.
    )
    micro_batch_size: int = 1
    recompute: bool = False
    schedule: str | Schedule = "1f1b"  # A built-in one's name, or a function.
    virtual_stages: int | None = None  # For "interleaved". A function of your own places its stages itself.


def simulated(plan):
    """The plan's GpuStep, which has `seconds`, `needed_bytes`, `row()` and `timeline()`. It need not fit in memory.

    Raises UsageError if the plan breaks a rule.
    """
    if type(plan) is not Plan:
        raise UsageError(f"a plan must be a Plan, and not {plan!r}")
    names = "replicas", "tp_size", "cp_size", "pp_size", "micro_batch_size"
    sizes = {name: getattr(plan, name) for name in names}
    if any(type(size) is not int or size < 1 for size in sizes.values()):
        raise UsageError(f"each size must be an int of at least 1, but they are {sizes}")
    if plan.zero_stage not in ("ddp", "zero1", "zero2", "zero3"):
        raise UsageError(f"zero_stage must be ddp, zero1, zero2 or zero3, and not {plan.zero_stage!r}")
    if not callable(plan.schedule) and plan.schedule not in SCHEDULES:
        raise UsageError(
            f"schedule must be a function or one of {', '.join(SCHEDULES)}, and not {plan.schedule!r}"
        )
    strategy = Strategy(
        batch_size=BATCH_SIZE,
        attention="flash",
        sequence_parallel=True,
        zero_stage=plan.zero_stage,
        recompute=bool(plan.recompute),
        virtual_stages=plan.virtual_stages,
        **sizes,
    )
    if strategy.ranks != GPUS:
        raise UsageError(
            f"replicas × tp_size × cp_size × pp_size is {strategy.ranks}, but there are {GPUS} GPUs"
        )
    if BATCH_SIZE % (plan.replicas * plan.micro_batch_size):
        raise UsageError(f"replicas × micro_batch_size must divide the batch of {BATCH_SIZE} windows")
    step = GpuStep(MODEL, CLUSTER, strategy, plan.schedule)
    if step.schedule.has_weight_passes and plan.zero_stage in ("zero2", "zero3"):
        raise UsageError(
            "ZeRO-2 and 3 reduce the gradients within the backward pass, so they cannot have W passes"
        )
    return step

"""`minitrain plan --gpu`: from the flags to a plan for a GPU cluster."""

import argparse
from dataclasses import replace

from minitrain.cli.plan_flags import rank_counts, require_groups
from minitrain.errors import UsageError
from minitrain.meter.formulas import SHARDED
from minitrain.plan.gpu.cluster import CLUSTERS, PROVENANCE, Cluster
from minitrain.plan.gpu.search import search
from minitrain.plan.gpu.step import GpuStep
from minitrain.plan.gpu.strategy import Strategy
from minitrain.plan.rows import Plan
from minitrain.plan.shape import ModelShape
from minitrain.train.settings import Settings

_USUAL_REPLICAS = (8, 64, 1024)
_USUAL_TOKENS_PER_STEP = 2**22


def plan_on_gpus(args: argparse.Namespace, settings: Settings, shape: ModelShape) -> Plan:
    cluster, groups = _cluster(args), []
    for ranks in rank_counts(args.ranks, settings, _USUAL_REPLICAS):
        require_groups(ranks, settings)
        strategy = _strategy(args, settings, shape, ranks)
        if not args.meshes:
            stages = [replace(strategy, zero_stage=stage) for stage in SHARDED]
            groups.append([GpuStep(shape, cluster, each, settings.pipeline) for each in stages])
        elif found := search(shape, cluster, ranks, strategy, args.pipeline, args.micro_batch_size):
            groups.append(found)
        else:
            raise UsageError(
                f"no mesh of {ranks:,} ranks suits this model and batch; give a larger --batch-size"
            )
    kernels = [f"{strategy.attention} attention", *["recomputation"] * strategy.recompute]
    kernels += ["sequence parallelism"] * strategy.sequence_parallel
    batches = ", ".join(dict.fromkeys(f"{group[0].strategy.batch_size:,}" for group in groups))
    title = (
        f"{shape.parameters:,} parameters on {cluster.name}s of {cluster.memory / 1e9:g} GB, with Adam and "
        f"{', '.join(kernels)}.\nA batch is {batches} sequences of {shape.context:,} tokens"
    )
    notes = [] if args.meshes else ["Communication is the time that no work hides."]
    notes += ["MFU is the share of the peak FLOP/s that the model needs."]
    rows = [[step.row() for step in group] for group in groups]
    return Plan(title, rows, groups[0][0].timeline, [*notes, PROVENANCE])


def _cluster(args: argparse.Namespace) -> Cluster:
    given = {
        name: getattr(args, name) for name in ("memory", "local_bandwidth", "ranks_per_machine", "latency")
    }
    given["network_bandwidth"] = args.bandwidth
    return replace(CLUSTERS[args.gpu], **{name: value for name, value in given.items() if value is not None})


def _strategy(args: argparse.Namespace, settings: Settings, shape: ModelShape, ranks: int) -> Strategy:
    """A recipe's default batch suits a laptop, so it does not count here."""
    replicas = settings.replicas_on(ranks)
    if args.meshes:
        usual = max(_USUAL_TOKENS_PER_STEP // shape.context, -(-ranks // 8))
    else:
        rounds = 4 * settings.pp_size if settings.pp_size > 1 else 1
        usual = replicas * (args.per_rank_batch_size or rounds * (args.micro_batch_size or 1))
    settings = replace(settings, batch_size=args.batch_size or usual)
    return Strategy(
        batch_size=settings.batch_size,
        micro_batch_size=min(settings.micro_batch_on(ranks), settings.batch_size),
        replicas=replicas,
        tp_size=settings.tp_size,
        pp_size=settings.pp_size,
        cp_size=settings.cp_size,
        ep_size=settings.ep_size,
        virtual_stages=settings.virtual_stages,
        attention=args.attention or "flash",
        recompute=settings.recompute,
        sequence_parallel=args.sequence_parallel,
    )

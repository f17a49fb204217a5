"""`minitrain plan` without --gpu: from the flags to a plan for minitrain's own runs."""

import argparse

from minitrain.cli.plan_flags import rank_counts, require_groups
from minitrain.engine.guards.mesh import require_fit
from minitrain.errors import UsageError
from minitrain.plan.any_model import AnyModel
from minitrain.plan.outlines import image_outline, text_outline
from minitrain.plan.planner import Planner, schedule_of
from minitrain.plan.rank_share import ModelShares
from minitrain.plan.rows import Plan
from minitrain.plan.shape import ModelShape
from minitrain.plan.speeds import Speeds
from minitrain.train.settings import Settings

_USUAL_REPLICAS = (1, 4, 64, 1024)
_MOST_RANKS_MEASURED = 8


def plan_own_runs(args: argparse.Namespace, settings: Settings, shape: ModelShape | None) -> Plan:
    counts = rank_counts(args.ranks, settings, _USUAL_REPLICAS)
    notes = ["State is parameters, gradients and optimiser state."]
    model: AnyModel | ModelShares
    if args.parameters:
        model = AnyModel(round(args.parameters), args.units)
        notes += ["Transient buffers come on top; --units counts them."] * (not args.units)
        notes += ["Activations come on top; --recipe counts them."]
    else:
        model = _shares(settings, shape, counts)
        notes += ["In all, a rank also holds transient buffers, activations and the loss's logits."]
    planner = Planner(model, settings, args.per_rank_batch_size, args.memory, _speeds(args, model))
    groups = [planner.meshes(ranks) if args.meshes else planner.costs(ranks) for ranks in counts]
    if planner.speeds and not args.meshes:
        bound = planner.communication_bound_from(max(counts))
        for row in (row for group in groups for row in group):
            row["communication_bound_from_ranks"] = bound[row["stage"]]
        never = f"not up to {max(counts):,} ranks"
        lines = [
            f"  {stage:6} {f'from {ranks:,} ranks' if ranks else never}" for stage, ranks in bound.items()
        ]
        notes[:0] = ["Communication takes longer than compute:", *lines]
    notes += [
        "These are the costs of minitrain's own NumPy code. For a GPU cluster, give --gpu and a model's shape."
    ]
    if max(counts) > _MOST_RANKS_MEASURED:
        notes += [f"Beyond {_MOST_RANKS_MEASURED} ranks this is a prediction that no run has checked."]
    title = f"{model.parameters:,} parameters, {settings.precision}, {settings.optimizer}"
    return Plan(title, groups, lambda: planner.timeline(groups[0][0]), notes)


def _shares(settings: Settings, shape: ModelShape | None, counts: list[int]) -> ModelShares:
    """Refuses what training would."""
    if shape and not shape.is_llama and (not shape.tied or shape.ffn_width != 4 * shape.width):
        raise UsageError("minitrain's GPT has a tied head and an MLP of 4 × width; for this one, give --gpu")
    experts = shape.experts if shape else 0
    if max(experts, 1) % settings.ep_size:
        raise UsageError(f"--ep-size {settings.ep_size} must divide the model's {experts} experts")
    shares = ModelShares(text_outline(shape, settings) if shape else image_outline(settings), settings)
    stages = schedule_of(settings).stage_ranks
    for ranks in counts:
        require_fit(shares.model, ranks, settings, len(stages))
        require_groups(ranks, settings)
    return shares


def _speeds(args: argparse.Namespace, model: AnyModel | ModelShares) -> Speeds | None:
    machine = args.ranks_per_machine, args.local_bandwidth
    if {args.bandwidth, args.latency, args.samples_per_second, args.flops, *machine} == {None}:
        return None
    if args.bandwidth is None or (args.samples_per_second is None) == (args.flops is None):
        raise UsageError("the step time needs --bandwidth, and either --samples-per-second or --flops")
    if machine.count(None) == 1:
        raise UsageError("--ranks-per-machine and --local-bandwidth go together")
    products = model.multiply_adds if isinstance(model, ModelShares) else model.parameters
    passes = 4 if args.recompute else 3  # For y, dx and dw, and for y again.
    rate = args.samples_per_second or args.flops / (2 * passes * products)
    return Speeds(
        args.bandwidth, args.latency or 0.0, rate, args.ranks_per_machine or 1, args.local_bandwidth or 0.0
    )

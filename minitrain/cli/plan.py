"""`minitrain plan`: memory, traffic and step time for any model size and number of ranks."""

import argparse
import json
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from minitrain.cli.plan_flags import MESH, OF_A_RECIPE, SETTINGS, add_flags, check_flags
from minitrain.engine.placement import require_fit
from minitrain.errors import UsageError
from minitrain.meter.formulas import SHARDED
from minitrain.plan import drawing
from minitrain.plan.gpu.cluster import CLUSTERS, PROVENANCE, Cluster
from minitrain.plan.gpu.search import search
from minitrain.plan.gpu.step import GpuStep
from minitrain.plan.gpu.strategy import Strategy
from minitrain.plan.outlines import image_outline, text_outline
from minitrain.plan.planner import AnyModel, Planner, schedule_of
from minitrain.plan.rank_share import ModelShares
from minitrain.plan.rows import Row
from minitrain.plan.shape import ModelShape, read_model_config, shape_of_config, shape_of_recipe
from minitrain.plan.simulator import Timeline
from minitrain.plan.step_cost import Speeds
from minitrain.plan.table import table
from minitrain.recipes.blueprint import TEXT_RECIPES
from minitrain.recipes.catalogue import recipe_settings
from minitrain.train.settings import Settings

_REPLICAS, _GPU_REPLICAS = (1, 4, 64, 1024), (8, 64, 1024)
_MOST_RANKS_MEASURED = 8
_MOST_LAYERS = 1000
_MESHES_SHOWN = 8
_USUAL_TOKENS_PER_STEP = 2**22


@dataclass(frozen=True)
class _Plan:
    title: str
    groups: list[list[Row]]  # One for each number of ranks.
    timeline: Callable[[], Timeline]  # Of the first row.
    notes: list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    given = {name: value for name, value in vars(args).items() if value is not None}
    check_flags(given)
    if args.timeline:
        drawing.require_drawable(Path(args.timeline))
    settings, shape = _settings_and_shape(given)
    plan = _on_gpus(args, settings, shape) if args.gpu and shape else _of_own_runs(args, settings, shape)
    timeline = None if args.timeline is None else plan.timeline()
    if args.json:
        print(json.dumps([row for group in plan.groups for row in group], indent=2))
    else:
        shown = [_best(group) for group in plan.groups] if args.meshes else plan.groups
        print(f"{plan.title}. For each rank:\n\n{table(shown, bool(args.meshes))}\n")
        notes = (_about_the_ranking(plan.groups, settings) if args.meshes else []) + plan.notes
        print("\n".join(textwrap.fill(note, 110) for note in notes))
    if timeline:
        _draw(timeline, plan.groups[0][0], args)
    return 0


def _settings_and_shape(given: dict[str, Any]) -> tuple[Settings, ModelShape | None]:
    chosen = {name: given[name] for name in (*OF_A_RECIPE, *MESH, *SETTINGS) if name in given}
    if "model" in given:
        shape = shape_of_config(read_model_config(given["model"]))
        settings = recipe_settings(
            "llama" if shape.is_llama else "gpt", **{"context": shape.context} | chosen
        )
        assert settings.context
        shape = replace(shape, context=settings.context, positions=max(settings.context, shape.context))
    else:
        settings = recipe_settings(given.get("recipe", "mlp"), **chosen)
        if settings.recipe not in TEXT_RECIPES:
            return settings, None
        shape = shape_of_recipe(settings, given.get("vocabulary"))
    if shape.layers > _MOST_LAYERS:
        raise UsageError(f"--layers must be at most {_MOST_LAYERS:,}")
    return settings, replace(shape, dropout=settings.dropout > 0) if "dropout" in given else shape


def _rank_counts(args: argparse.Namespace, settings: Settings) -> list[int]:
    least = settings.tp_size * settings.pp_size * settings.cp_size * settings.ep_size
    return list(dict.fromkeys(args.ranks or (least * n for n in (_GPU_REPLICAS if args.gpu else _REPLICAS))))


def _require_groups(ranks: int, settings: Settings) -> None:
    sizes = {f"--{axis}-size": getattr(settings, f"{axis}_size") for axis in ("tp", "pp", "cp", "ep")}
    if ranks % math.prod(sizes.values()):
        mesh = " × ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
        raise UsageError(f"{mesh} needs a multiple of {math.prod(sizes.values())} ranks, not {ranks}")


def _of_own_runs(args: argparse.Namespace, settings: Settings, shape: ModelShape | None) -> _Plan:
    counts, notes = _rank_counts(args, settings), ["State is parameters, gradients and optimiser state."]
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
    return _Plan(title, groups, lambda: planner.timeline(groups[0][0]), notes)


def _shares(settings: Settings, shape: ModelShape | None, counts: list[int]) -> ModelShares:
    """Refuses what training would."""
    if shape and not shape.is_llama and (not shape.tied or shape.ffn_width != 4 * shape.width):
        raise UsageError("minitrain's GPT has a tied head and an MLP of 4 × width; for this one, give --gpu")
    if max(shape.experts if shape else 0, 1) % settings.ep_size:
        raise UsageError(
            f"--ep-size {settings.ep_size} must divide the model's {(shape and shape.experts) or 0} experts"
        )
    if shape and (blocks := settings.context_blocks or settings.cp_size) > 1 and shape.context % (2 * blocks):
        raise UsageError(f"{blocks} context blocks need a --context that is a multiple of {2 * blocks}")
    shares = ModelShares(text_outline(shape, settings) if shape else image_outline(settings), settings)
    mesh, stages = (
        (settings.tp_size, settings.pp_size, settings.slice_count),
        schedule_of(settings).stage_ranks,
    )
    for ranks in counts:
        require_fit(shares.model, ranks, *mesh, shares.bucket_elements, settings.exact, len(stages))
        _require_groups(ranks, settings)
    return shares


def _speeds(args: argparse.Namespace, model: AnyModel | ModelShares) -> Speeds | None:
    machine = args.ranks_per_machine, args.local_bandwidth
    if all(
        value is None
        for value in (args.bandwidth, args.latency, args.samples_per_second, args.flops, *machine)
    ):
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


def _on_gpus(args: argparse.Namespace, settings: Settings, shape: ModelShape) -> _Plan:
    cluster, groups = _cluster(args), []
    for ranks in _rank_counts(args, settings):
        _require_groups(ranks, settings)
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
    return _Plan(title, rows, groups[0][0].timeline, [*notes, PROVENANCE])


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
        sequence_parallel=bool(args.sequence_parallel),
    )


def _best(ranked: list[Row]) -> list[Row]:
    """On GPUs many ZeRO stages tie, so each mesh stands once."""
    rows = [row for row in ranked if row.get("fits", True)] or ranked
    if "mfu" in rows[0]:
        firsts = {str(row["mesh"]): row for row in reversed(rows)}
        rows = [row for row in rows if firsts[str(row["mesh"])] is row]
    return rows[:_MESHES_SHOWN]


def _about_the_ranking(groups: list[list[Row]], settings: Settings) -> list[str]:
    notes = []
    for group in groups:
        ranks, fitting = group[0]["ranks"], sum(row.get("fits", True) for row in group)
        if "fits" in group[0] and fitting:
            notes.append(f"On {ranks:,} rank(s), {fitting} of {len(group)} meshes and ZeRO stages fit.")
        elif not fitting:
            advice = "more ranks" if settings.recompute else "--recompute, or more ranks"
            notes.append(f"On {ranks:,} rank(s) nothing fits; those shown come closest. Try {advice}.")
    is_timed = "step_seconds" in groups[0][0]
    order = "the shortest step" if is_timed else "the least traffic; give --bandwidth to rank by time"
    return [*notes, f"The best come first, by {order}. --json lists all."]


def _draw(timeline: Timeline, row: Row, args: argparse.Namespace) -> None:
    title = f"{row['schedule']} on {len(timeline.passes)} pipeline rank(s): {timeline.idle_share:.1%} idle"
    if args.timeline:
        unit = "seconds" if "step_seconds" in row else "time (1 is a micro-batch through the whole model)"
        drawing.save_picture(timeline, Path(args.timeline), title, unit)
        print("" if args.json else f"Timeline: {args.timeline}\n", end="")
    else:
        print(f"\n{title}\n{drawing.as_text(timeline)}\n{drawing.KEY}")

"""`minitrain plan`: memory, traffic and step time for any model size and number of ranks."""

import argparse
import json
from collections.abc import Iterable
from typing import Any

from minitrain.cli.quantities import PREFIXES, bandwidth, byte_count, quantity, whole_numbers
from minitrain.engine.placement import require_fit
from minitrain.errors import UsageError
from minitrain.plan.outlines import outline_of
from minitrain.plan.plan_table import table
from minitrain.plan.planner import MOST_TENSOR_RANKS, AnyModel, Planner
from minitrain.plan.rank_share import Parts
from minitrain.plan.step_cost import Row, Speeds
from minitrain.recipes.catalogue import GPT_SHAPE, RECIPES, recipe_settings
from minitrain.train.settings import CHOICES
from minitrain.validation import flag

_OF_A_RECIPE = ("data", "image_size", "hidden", "arch", *GPT_SHAPE, "bucket_size", "dropout", "recompute")
_OF_A_MESH = ("tp_size", "pp_size", "pipeline", "slices")
_SETTINGS = ("precision", "optimizer", "momentum", "ema", "batch_size", "micro_batch_size", "exact")
_REPLICAS = (1, 4, 64, 1024)
_MOST_RANKS_MEASURED, _MOST_RANKS_ON_A_MESH, _MOST_RANKS = 8, 10**6, 10**9
_LARGEST = {"layers": 1000, "image_size": 1024, "tp_size": MOST_TENSOR_RANKS, "slices": MOST_TENSOR_RANKS}
_MESHES_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = quantity(PREFIXES | {"b": 1e9}, "7.5e9 or 7.5B", least=1)
    model = parser.add_mutually_exclusive_group(required=True).add_argument
    model("--parameters", type=count, metavar="7.5e9", help="plan for any model of this size")
    model("--recipe", choices=list(RECIPES), help="plan for a recipe's model, with its defaults")
    add = parser.add_argument
    add("--ranks", type=whole_numbers, metavar="1,4,64,1024", help="rank counts")
    add("--memory", type=byte_count, metavar="32GB", help="a rank's memory: show what fits")
    add("--json", action="store_true", help="print a list of objects, in bytes and seconds")

    add = parser.add_argument_group("as in training (with --parameters: fp32 and Adam)").add_argument
    add("--precision", choices=CHOICES["precision"])
    add("--optimizer", choices=CHOICES["optimizer"])
    add("--momentum", type=float)
    add("--ema", type=float, metavar="DECAY")
    add("--batch-size", type=int, metavar="B")
    add("--per-rank-batch-size", type=int, metavar="b")
    add("--micro-batch-size", type=int, metavar="M")
    add("--exact", action="store_true", default=None)
    add("--data", metavar="NAME|PATH", help="a named image set need not be on disk")
    add("--image-size", type=int, metavar="N")
    add("--hidden", type=whole_numbers, metavar="256,256")
    add("--arch", metavar="resnet20")
    add("--bucket-size", type=byte_count, metavar="512KiB")
    for name in GPT_SHAPE:
        add(flag(name), type=int)
    add("--vocabulary", type=int, metavar="V", help="the GPT's, in place of that of --data")
    add("--dropout", type=float, metavar="RATE")
    add("--recompute", action="store_true", default=None)

    add = parser.add_argument_group("a mesh, with --recipe").add_argument
    add("--tp-size", type=int, metavar="T")
    add("--pp-size", type=int, metavar="P")
    add("--pipeline", choices=CHOICES["pipeline"])
    add("--slices", type=int, metavar="S")
    add(
        "--meshes",
        action="store_true",
        default=None,
        help="try every mesh and stage, and rank those that fit",
    )

    add = parser.add_argument_group("step time: give --bandwidth and one of the two rates").add_argument
    seconds = quantity({"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}, "50us or 2ms", least=0)
    add("--bandwidth", type=bandwidth, metavar="200Mbit", help="what a rank can send in a second")
    add("--latency", type=seconds, metavar="50us", help="of one message (default: 0)")
    add("--ranks-per-machine", type=int, metavar="R", help="so many neighbours share --local-bandwidth")
    add("--local-bandwidth", type=bandwidth, metavar="300GB/s", help="within a machine")
    rate, flops = quantity({"": 1}, "1500"), quantity(PREFIXES, "1e14 or 100T")
    add("--samples-per-second", type=rate, metavar="RATE", help="the throughput of one rank training alone")
    add("--flops", type=flops, metavar="100T", help="a rank's FLOP/s; each use of a weight takes 6")
    add("--units", type=int, metavar="U", help="with --parameters: equal units, such as layers")


def run(args: argparse.Namespace) -> int:
    planner, counts = _planner(args)
    groups = [planner.meshes(ranks) if args.meshes else planner.costs(ranks) for ranks in counts]
    rows = [row for group in groups for row in group]
    bound = planner.communication_bound_from(max(counts)) if planner.speeds and not args.meshes else {}
    if args.json:
        for row in rows if bound else ():
            row["communication_bound_from_ranks"] = bound[row["stage"]]
        print(json.dumps(rows, indent=2))
        return 0

    settings, model = planner.settings, planner.model
    print(f"{model.parameters:,} parameters, {settings.precision}, {settings.optimizer}. For each rank:")
    print(
        "\n" + table([_best(group) for group in groups] if args.meshes else groups, bool(args.meshes)) + "\n"
    )
    if args.meshes:
        _explain_ranking(planner, groups)
    if bound:
        print("Communication takes longer than compute:")
        for stage, ranks in bound.items():
            print(f"  {stage:6}", f"from {ranks:,} ranks" if ranks else f"not up to {max(counts):,} ranks")
    print("State is parameters, gradients and optimiser state.")
    if isinstance(model, Parts):
        print("In all, a rank also holds transient buffers, activations and the loss's logits.")
    else:
        print("Transient buffers come on top; --units counts them.\n" * (not model.units), end="")
        print("Activations come on top; --recipe counts them.")
    if max(counts) > _MOST_RANKS_MEASURED:
        print(f"Beyond {_MOST_RANKS_MEASURED} ranks this is a prediction that no run has checked.")
    return 0


def _best(ranked: list[Row]) -> list[Row]:
    return ([row for row in ranked if row.get("fits", True)] or ranked)[:_MESHES_SHOWN]


def _explain_ranking(planner: Planner, groups: list[list[Row]]) -> None:
    for group in groups:
        ranks, fitting = group[0]["ranks"], sum(row.get("fits", True) for row in group)
        if planner.memory is not None and fitting:
            print(f"On {ranks:,} rank(s), {fitting} of {len(group)} meshes and stages fit.")
        elif not fitting:
            advice = "more ranks" if planner.settings.recompute else "--recompute, or more ranks"
            print(f"On {ranks:,} rank(s) nothing fits; those shown come closest. Try {advice}.")
    order = "the shortest step" if planner.speeds else "the least traffic; give --bandwidth to rank by time"
    print(f"The best come first, by {order}. --json lists all.")


def _planner(args: argparse.Namespace) -> tuple[Planner, list[int]]:
    """With the rank counts to plan for."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    _check(given)
    chosen = {name: given[name] for name in (*_OF_A_RECIPE, *_OF_A_MESH, *_SETTINGS) if name in given}
    settings = recipe_settings(args.recipe or "mlp", **chosen)
    replica = settings.tp_size * settings.pp_size
    counts = list(dict.fromkeys(args.ranks or (replica * replicas for replicas in _REPLICAS)))
    model: AnyModel | Parts
    if args.recipe:
        model = Parts(outline_of(settings, args.vocabulary), settings)
        mesh = settings.tp_size, settings.pp_size, settings.slice_count
        for ranks in counts:
            require_fit(model.model, ranks, *mesh, model.bucket_elements, settings.exact)
    else:
        model = AnyModel(round(args.parameters), args.units)
    return Planner(model, settings, args.per_rank_batch_size, args.memory, _speeds(args, model)), counts


def _check(given: dict[str, Any]) -> None:
    def refuse(names: Iterable[str], reason: str) -> None:
        if name := next((name for name in names if name in given), None):
            raise UsageError(f"{flag(name)} {reason}")

    on_a_mesh = given.keys() & {"meshes", "tp_size", "pp_size"}
    most = _MOST_RANKS_ON_A_MESH if on_a_mesh else _MOST_RANKS
    if not all(1 <= ranks <= most for ranks in given.get("ranks", ())):
        raise UsageError(f"--ranks must be whole numbers from 1 to {most:,}")
    for name in ("per_rank_batch_size", "units", "memory", "vocabulary", "ranks_per_machine"):
        if not 1 <= given.get(name, 1) < 2**63:
            raise UsageError(f"{flag(name)} must be at least 1 and below 2**63")
    for name, largest in _LARGEST.items():
        if given.get(name, 1) > largest:
            raise UsageError(f"{flag(name)} must be at most {largest:,}")
    batches = given.keys() & {"batch_size", "per_rank_batch_size"}
    if len(batches) == 2:
        raise UsageError("give --batch-size or --per-rank-batch-size, not both")
    if "recipe" in given:
        refuse(["units"], "goes with --parameters")
    else:
        refuse(
            (*_OF_A_MESH, "meshes"), "needs the model's shape, such as --recipe gpt --layers 32 --width 4096"
        )
        refuse(_OF_A_RECIPE, "goes with --recipe")
        if not batches:
            refuse(
                ("bandwidth", "micro_batch_size"),
                "needs --batch-size or --per-rank-batch-size with --parameters",
            )
    if given.get("recipe") != "gpt" or "data" in given:
        refuse(["vocabulary"], "goes with --recipe gpt, in place of --data")
    if given.get("recipe") == "gpt":
        refuse(["image_size"], "does not apply to the gpt recipe")
    if "meshes" in given:
        refuse(("tp_size", "pp_size", "slices"), "is for --meshes to choose")
        refuse(["per_rank_batch_size"], "would give each mesh another batch; give --meshes a --batch-size")


def _speeds(args: argparse.Namespace, model: AnyModel | Parts) -> Speeds | None:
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
    products = model.multiply_adds if isinstance(model, Parts) else model.parameters
    passes = 4 if args.recompute else 3  # For y, dx and dw, and for y again.
    rate = args.samples_per_second or args.flops / (2 * passes * products)
    return Speeds(
        args.bandwidth, args.latency or 0.0, rate, args.ranks_per_machine or 1, args.local_bandwidth or 0.0
    )

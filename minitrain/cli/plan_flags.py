"""The flags of `minitrain plan`, which of them go together, and the settings that they make."""

import argparse
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from minitrain.cli.common.flags import add_training_flags
from minitrain.cli.common.quantities import PREFIXES, bandwidth, byte_count, quantity, whole_numbers
from minitrain.errors import UsageError
from minitrain.parallel.schedules import SCHEDULES
from minitrain.plan.gpu.cluster import CLUSTERS
from minitrain.plan.gpu.strategy import ATTENTION
from minitrain.plan.planner import MOST_TENSOR_RANKS
from minitrain.plan.shape import ModelShape, read_model_config, shape_of_config, shape_of_recipe
from minitrain.recipes.blueprint import TEXT_RECIPES
from minitrain.recipes.catalogue import RECIPES, recipe_settings
from minitrain.train.settings import Settings
from minitrain.validation import flag

_SHAPE = ("layers", "heads", "width", "kv_heads", "ffn_width", "experts", "active_experts")
_OF_IMAGES = ("image_size", "hidden", "arch")
_OF_DATA = ("data", "token_type", "context")
_OF_A_RECIPE = (*_OF_DATA, *_OF_IMAGES, *_SHAPE, "bucket_size", "dropout", "recompute", "lora_rank")
_MESH = ("tp_size", "pp_size", "cp_size", "ep_size", "pipeline", "virtual_stages", "slices", "context_blocks")
_SETTINGS = ("precision", "optimizer", "momentum", "ema", "batch_size", "micro_batch_size", "exact")
_NOT_ON_GPUS = ("momentum", "ema", "exact", "lora_rank", "bucket_size", "slices", "context_blocks")
_MOST_RANKS_ON_A_MESH, _MOST_RANKS = 10**6, 10**9
_MOST_LAYERS = 1000
_LARGEST = {
    **dict.fromkeys(("image_size", "experts", "pp_size", "context_blocks"), 1024),
    **dict.fromkeys(("tp_size", "slices"), MOST_TENSOR_RANKS),
    "virtual_stages": 64,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = quantity(PREFIXES | {"b": 1e9}, "7.5e9 or 7.5B", least=1)
    model = parser.add_mutually_exclusive_group(required=True).add_argument
    model(
        "--parameters", type=count, metavar="7.5e9", help="any model of this size; by default fp32 and Adam"
    )
    model("--recipe", choices=list(RECIPES), help="plan for a recipe's model, with its defaults")
    model("--model", metavar="SOURCE", help="plan for a Hugging Face config: its file, its folder or hf:NAME")
    add = parser.add_argument
    add("--ranks", type=whole_numbers, metavar="1,4,64,1024", help="rank counts")
    add("--memory", type=byte_count, metavar="32GB", help="a rank's memory: show what fits")
    add("--json", action="store_true", help="print a list of objects, in bytes and seconds")
    add("--data", metavar="NAME|PATH", help="a named image set need not be on disk")
    add("--vocabulary", type=int, metavar="V", help="a language model's, in place of that of --data")
    add("--pipeline", metavar="|".join([*SCHEDULES, "FILE"]))
    add("--meshes", action="store_true", help="try every mesh and ZeRO stage, and rank those that fit")
    drawn = "draw the first row's step: as text, or in a .png, .svg or .pdf"
    add("--timeline", nargs="?", const="", metavar="FILE", help=drawn)

    add = parser.add_argument_group("a GPU cluster, in place of minitrain's own runs").add_argument
    add("--gpu", type=str.lower, choices=list(CLUSTERS))
    add("--attention", choices=ATTENTION, help="default: flash")
    add("--sequence-parallel", action="store_true", help="also split what tensor ranks repeat")

    as_in_training = {*_OF_A_RECIPE, *_MESH, *_SETTINGS, "per_rank_batch_size"} - {"data", "pipeline"}
    add_training_flags(parser, only=set(map(flag, as_in_training)))
    parser.set_defaults(**dict.fromkeys(as_in_training))

    add = parser.add_argument_group(
        "step time: without --gpu, give --bandwidth and one of the two rates"
    ).add_argument
    seconds = quantity({"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}, "50us or 2ms", least=0)
    add("--bandwidth", type=bandwidth, metavar="200Mbit", help="what a rank can send in a second")
    add("--latency", type=seconds, metavar="50us", help="of one message (default: 0)")
    add("--ranks-per-machine", type=int, metavar="R", help="so many neighbours share --local-bandwidth")
    add("--local-bandwidth", type=bandwidth, metavar="300GB/s", help="within a machine")
    rate, flops = quantity({"": 1}, "1500"), quantity(PREFIXES, "1e14 or 100T")
    add("--samples-per-second", type=rate, metavar="RATE", help="the throughput of one rank training alone")
    add("--flops", type=flops, metavar="100T", help="a rank's FLOP/s; each use of a weight takes 6")
    add("--units", type=int, metavar="U", help="with --parameters: equal units, such as layers")


def check_flags(given: dict[str, Any]) -> None:
    def refuse(names: Iterable[str], reason: str) -> None:
        if name := next((name for name in names if name in given), None):
            raise UsageError(f"{flag(name)} {reason}")

    on_a_mesh = given.keys() & {"meshes", "gpu", *_MESH}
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
    if "parameters" not in given:
        refuse(["units"], "goes with --parameters")
    else:
        shaped = (*_MESH, "meshes", "gpu", "timeline")
        refuse(shaped, "needs the model's shape: --model, or such as --recipe gpt --layers 32 --width 4096")
        refuse(_OF_A_RECIPE, "goes with --recipe")
        if given.get("optimizer") == "muon":
            refuse(["optimizer"], "muon needs the model's shape, since only its hidden matrices get Muon")
        if not batches:
            refuse(
                ("bandwidth", "micro_batch_size"),
                "needs --batch-size or --per-rank-batch-size with --parameters",
            )
    is_text = "model" in given or given.get("recipe") in TEXT_RECIPES
    if "model" in given:
        refuse((*_SHAPE, "vocabulary", "data"), "is set by --model; of its shape, only --context can change")
    if not is_text or "data" in given:
        refuse(["vocabulary"], "goes with --recipe gpt or llama, in place of --data")
    if is_text:
        refuse(_OF_IMAGES, "does not apply to a language model")
    else:
        refuse(
            ("gpu", "cp_size", "context_blocks"), "is for language models: --recipe gpt or llama, or --model"
        )
    if "experts" not in given:
        refuse(["active_experts"], "needs --experts")
    if given.get("timeline") == "" and given.get("json"):
        raise UsageError("with --json, --timeline needs a file to draw in")
    if "gpu" in given:
        refuse(_NOT_ON_GPUS, "belongs to minitrain's own runs, and not with --gpu")
        refuse(("flops", "samples_per_second"), "is for --gpu to work out")
        is_adam = "adam" in given.get("optimizer", "adam")
        if not is_adam or given.get("precision", "bf16") not in ("bf16", "fp16"):
            raise UsageError("--gpu plans for Adam or AdamW, in bf16 or fp16")
    else:
        refuse(("attention", "sequence_parallel"), "goes with --gpu")
    if "meshes" in given:
        further = ("cp_size", "ep_size") if "gpu" in given else ()
        refuse(("tp_size", "pp_size", "slices", *further), "is for --meshes to choose")
        if given.get("pipeline", "1f1b") not in SCHEDULES:
            refuse(
                ["pipeline"], f"with --meshes must be one of {', '.join(SCHEDULES)}: a file is for one mesh"
            )
        refuse(["per_rank_batch_size"], "would give each mesh another batch; give --meshes a --batch-size")


def settings_and_shape(given: dict[str, Any]) -> tuple[Settings, ModelShape | None]:
    chosen = {name: given[name] for name in (*_OF_A_RECIPE, *_MESH, *_SETTINGS) if name in given}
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


def rank_counts(given: Iterable[int] | None, settings: Settings, usual_replicas: Iterable[int]) -> list[int]:
    """Those of --ranks, each once, or else enough for each usual number of replicas."""
    return list(dict.fromkeys(given or (settings.mesh_ranks * n for n in usual_replicas)))


def require_groups(ranks: int, settings: Settings) -> None:
    if ranks % settings.mesh_ranks:
        sizes = {f"--{axis}-size": getattr(settings, f"{axis}_size") for axis in ("tp", "pp", "cp", "ep")}
        mesh = " × ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
        raise UsageError(f"{mesh} needs a multiple of {settings.mesh_ranks} ranks, not {ranks}")

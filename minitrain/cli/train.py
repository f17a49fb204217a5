"""`python -m minitrain.{ddp,zero1,zero2,zero3}`."""

import contextlib
import io
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minitrain.cli.common.parser import Parser
from minitrain.cli.common.ranks import run_on_ranks
from minitrain.errors import UsageError
from minitrain.validation import flag

if TYPE_CHECKING:
    from minitrain.comm import Communicator
    from minitrain.train.settings import Settings

MISSED_TARGET = 21
_MESH_SIZES = "tp_size", "pp_size", "cp_size"


def main(stage: str, argv: Sequence[str] | None = None) -> int:
    return run_on_ranks(lambda world: _train(stage, argv, world))


def _train(stage: str, argv: Sequence[str] | None, world: "Communicator") -> int:
    # Imported here, so that Ctrl-C during the first second is handled too.
    from minitrain.cli.common.flags import add_training_flags
    from minitrain.comm.shared_errors import on_first_rank
    from minitrain.recipes.assembly import recipe_config, recipe_trainer
    from minitrain.recipes.catalogue import recipe_settings
    from minitrain.runs.folder import CHECKPOINT
    from minitrain.runs.folder_writer import named_folder
    from minitrain.train.guards import MissedTarget
    from minitrain.train.memory_check import explaining_memory_errors

    parser = Parser(
        prog=f"python -m minitrain.{stage}", description=f"Train with {stage}, under mpirun or alone."
    )
    add_training_flags(parser)
    with contextlib.redirect_stdout(sys.stdout if world.rank == 0 else io.StringIO()):  # --help, once.
        given: dict[str, Any] = vars(parser.parse_args(argv)) | {"stage": stage}
    out, resume = (named_folder(given.pop(name)) if name in given else None for name in ("out", "resume"))
    overwrite = given.pop("overwrite", False)
    restored = None
    if resume is None:
        apply_rank_count(given, world.size)
        settings = recipe_settings(**given)
    else:
        if overwrite or (out is not None and out.resolve() != resume.resolve()):
            raise UsageError("--resume goes on in its own folder, so it takes neither --out nor --overwrite")
        config = recipe_config(resume, world)
        out, settings = resume, _resumed_settings(resume, config, given, world.size)
        restored = config if on_first_rank(world, (resume / CHECKPOINT).exists) else None

    try:
        with explaining_memory_errors():
            recipe_trainer(settings, config=restored).fit(out, overwrite=overwrite, resume=resume is not None)
    except MissedTarget as missed:
        if world.rank == 0:
            print(f"minitrain: {missed}", file=sys.stderr)
        return MISSED_TARGET
    return 0


def _resumed_settings(folder: Path, config: dict[str, Any], given: dict[str, Any], ranks: int) -> "Settings":
    """A resumed run keeps its mesh, unless the number of ranks or one of the mesh's flags is changed."""
    from minitrain.recipes.catalogue import with_one_length
    from minitrain.runs.resume import require_same_training
    from minitrain.train.settings import Settings, training_part_of

    saved, sizes = Settings.from_config(config), (*_MESH_SIZES, "ep_size")
    keeps_mesh = config.get("ranks") == ranks and not given.keys() & sizes
    for name in sizes:
        given.setdefault(name, getattr(saved, name) if keeps_mesh else 1)
    for cut, size in (("slices", "tp_size"), ("context_blocks", "cp_size")):
        if saved.exact and (count := getattr(saved, cut) or 1) % max(given[size], 1):
            raise UsageError(
                f"the exact run in {folder} began with {flag(cut)} {count}, which fixes its bits and is no "
                f"multiple of {flag(size)} {given[size]}. Go on with replicas or --pp-size, or begin a new run "
                f"with {flag(cut)} and --init-from"
            )
    apply_rank_count(given, ranks)
    settings = replace(saved, **with_one_length({"steps": None} | given))
    require_same_training(training_part_of(config), settings.training_part(), folder)
    return settings


def apply_rank_count(given: dict[str, Any], ranks: int) -> None:
    replica = max(math.prod(given.get(name, 1) for name in _MESH_SIZES), 1)
    replicas = max(ranks // replica, 1)
    if (expected := given.pop("dp_size", replicas)) != replicas:
        raise UsageError(
            f"--dp_size is {expected}, but the job has {replicas}; start it with mpirun -n {expected * replica}"
        )
    if "per_rank_batch_size" in given:
        if "batch_size" in given:
            raise UsageError("give --batch-size or --per-rank-batch-size, not both")
        if given["per_rank_batch_size"] < 1:
            raise UsageError("--per-rank-batch-size must be at least 1")
        given["batch_size"] = given.pop("per_rank_batch_size") * replicas

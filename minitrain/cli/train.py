"""`python -m minitrain.{ddp,zero1,zero2,zero3}`."""

import contextlib
import io
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from minitrain.cli.parser import Parser
from minitrain.cli.ranks import run_on_ranks
from minitrain.errors import UsageError

if TYPE_CHECKING:
    from minitrain.comm import Communicator

MISSED_TARGET = 21
_MESH_SIZES = "tp_size", "pp_size", "cp_size"


def main(stage: str, argv: Sequence[str] | None = None) -> int:
    def train(world: "Communicator") -> int:
        from minitrain.train.memory_check import explaining_memory_errors

        with explaining_memory_errors():
            return _train(stage, argv, world)

    return run_on_ranks(train)


def _train(stage: str, argv: Sequence[str] | None, world: "Communicator") -> int:
    # Imported here, so that Ctrl-C during the first second is handled too.
    from minitrain.cli.flags import add_training_flags
    from minitrain.comm.shared_errors import on_first_rank
    from minitrain.recipes.assembly import recipe_config, recipe_trainer
    from minitrain.recipes.catalogue import recipe_settings, with_one_length
    from minitrain.runs.folder import CHECKPOINT
    from minitrain.runs.folder_writer import named_folder
    from minitrain.runs.resume import require_same_training
    from minitrain.train.guards import MissedTarget
    from minitrain.train.settings import Settings, training_part_of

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
        out, saved = resume, Settings.from_config(config)
        keeps_mesh = config.get("ranks") == world.size and not given.keys() & {*_MESH_SIZES, "ep_size"}
        for name in (*_MESH_SIZES, "ep_size"):
            given.setdefault(name, getattr(saved, name) if keeps_mesh else 1)
        if saved.exact and (saved.slices or 1) % max(given["tp_size"], 1):
            raise UsageError(
                f"the exact run in {resume} began with --slices {saved.slices or 1}, which fixes its bits and is no "
                f"multiple of --tp-size {given['tp_size']}. Go on with replicas or --pp-size, or begin a new run "
                "with --slices and --init-from"
            )
        if saved.exact and (saved.context_blocks or 1) % max(given["cp_size"], 1):
            raise UsageError(
                f"the exact run in {resume} began with --context-blocks {saved.context_blocks or 1}, which fixes its "
                f"bits and is no multiple of --cp-size {given['cp_size']}. Begin a new run with --context-blocks and "
                "--init-from"
            )
        apply_rank_count(given, world.size)
        given.setdefault("steps", None)
        settings = replace(saved, **with_one_length(given))
        require_same_training(training_part_of(config), settings.training_part(), resume)
        restored = config if on_first_rank(world, (resume / CHECKPOINT).exists) else None

    try:
        recipe_trainer(settings, config=restored).fit(out, overwrite=overwrite, resume=resume is not None)
    except MissedTarget as missed:
        if world.rank == 0:
            print(f"minitrain: {missed}", file=sys.stderr)
        return MISSED_TARGET
    return 0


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

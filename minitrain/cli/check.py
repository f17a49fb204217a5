"""`minitrain check`: train a few steps on N ranks and on one process, and name the first tensor that differs."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from minitrain import validation
from minitrain.cli.common.flags import add_training_flags
from minitrain.cli.common.ranks import run_on_ranks
from minitrain.comm import Communicator
from minitrain.comm.supervision.launch import MOST_RANKS
from minitrain.comm.supervision.mpi_init import under_mpirun
from minitrain.comm.supervision.spawn import run_ranks
from minitrain.engine.options import least_ranks
from minitrain.errors import UsageError
from minitrain.train.examples import Examples
from minitrain.train.settings import CHOICES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=int, metavar="N", help="default: as many as the mesh needs, and at least 2")
    add("--stage", choices=CHOICES["stage"], default="zero3", help="the ZeRO stage (default: zero3)")
    add_training_flags(parser)
    parser.epilog = (
        "It takes 3 steps unless --steps is given, and exits with 0 if the runs agree, 1 if they do not."
    )


def run(args: argparse.Namespace) -> int:
    """`python -m` looks in the current folder first. So in a starter or a hunt, that copy of minitrain is checked."""
    given = {name: value for name, value in vars(args).items() if name not in ("command", "ranks")}
    if unusable := given.keys() & {"out", "resume", "overwrite", "record"}:
        raise UsageError(f"a check keeps no run folder, so it takes no {validation.flag(min(unusable))}")
    if under_mpirun():
        raise UsageError("minitrain check starts mpirun itself; run it alone, with --ranks N")
    if Path("minitrain/__init__.py").is_file() and not Path("minitrain/cli/check.py").is_file():
        raise UsageError(
            "the copy of minitrain in this folder has no training commands, so there is nothing to check"
        )
    ranks = least_ranks(given) if args.ranks is None else args.ranks
    validation.require("--ranks", ranks, 1 <= ranks <= MOST_RANKS, f"from 1 to {MOST_RANKS}")
    job = run_ranks(ranks, ["-m", "minitrain.cli.check", json.dumps(given)])
    print(job.stdout, end="")
    print(job.stderr, end="", file=sys.stderr)
    return job.returncode if job.returncode in (0, 2) else 1


def _check(world: Communicator) -> int:
    from minitrain.check.comparisons import Check
    from minitrain.cli.train import apply_rank_count
    from minitrain.recipes.assembly import task_trainer
    from minitrain.recipes.catalogue import recipe_named, recipe_settings
    from minitrain.recipes.images import IMAGE_RECIPES

    def say(text: object) -> None:
        if world.rank == 0:
            print(text, flush=True)

    def make_trainer(model: Any, settings: Any, comm: Communicator) -> Any:
        return task_trainer(replace(task, model=model, settings=settings), comm)

    given: dict[str, Any] = json.loads(sys.argv[1])
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    if given.get("recipe", "mlp") in IMAGE_RECIPES:
        given.setdefault("data", "mnist-sample")  # A few steps are not worth a download.
    exact = given.pop("exact", False)
    apply_rank_count(given, world.size)
    settings = recipe_settings(**given)
    comm = Communicator(timeout=settings.timeout)
    task = recipe_named(settings.recipe).task(settings, comm)
    examples = Examples(task.train, settings.train_samples, None, task.preprocess).count
    check = Check(make_trainer, task.model, task.settings, examples, comm, exact)
    say(f"Checking {Path(__file__).parents[1]}")
    data = Path(str(task.settings.data)).name
    say(f"{check.steps} steps of {settings.recipe} on {data}, with {check.choices}\n")
    for comparison in check.comparisons():
        say(comparison)
        if comparison.fails:
            return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(run_on_ranks(_check))

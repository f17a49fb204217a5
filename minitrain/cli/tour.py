"""`minitrain tour`: train one model with DDP and ZeRO-1/2/3, or a GPT on several meshes, and show what each costs."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from tabulate import tabulate

from minitrain.cli.common.outputs import claim_folder
from minitrain.cli.common.quantities import whole_numbers
from minitrain.comm.supervision.spawn import find_mpirun, run_ranks
from minitrain.errors import RunError, UsageError
from minitrain.files import write_text
from minitrain.machine import available_memory
from minitrain.report.page import figure, render
from minitrain.report.stored_run import StoredRun, read_run
from minitrain.report.tours import TOURS, Stop, Tour
from minitrain.runs.folder import holds_a_run
from minitrain.runs.folder_writer import named_folder, new_folder

_REPORT, _PICTURE = "report.html", "tour.png"
_MOST_RANKS = 64  # Unless there are more cores.
_BYTES_PER_RANK = 100e6  # Python, NumPy, MPI and the default model.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--recipe",
        choices=list(TOURS),
        default="mlp",
        help="gpt adds tensor and pipeline parallelism, and llama context and expert parallelism",
    )
    add("--ranks", type=int, default=4, metavar="N", help="default: 4")
    add("--steps", type=int, metavar="S", help="for each run (default: 30, or 10 for a language model)")
    add("--hidden", type=whole_numbers, metavar="512,512", help="the MLP's (default: eight layers of 512)")
    add("--out", metavar="DIR", help="default: a new folder under runs/")
    add("--overwrite", action="store_true", help="replace the tour in --out")


def run(args: argparse.Namespace) -> int:
    if args.ranks < 1 or (args.steps is not None and args.steps < 1):
        raise UsageError("--ranks and --steps must be at least 1")
    if args.hidden and args.recipe != "mlp":
        raise UsageError(f"--hidden does not apply to the {args.recipe} recipe")
    given = {name: value for name in ("steps", "hidden") if (value := getattr(args, name))}
    tour = TOURS[args.recipe](args.ranks, **given)
    _require_memory_for(max(stop.ranks for stop in tour.stops), args.recipe)
    find_mpirun()
    folder = _prepare_folder(None if args.out is None else named_folder(args.out), args.overwrite)
    runs = [_train(tour, stop, folder / stop.name) for stop in tour.stops]

    on_meshes = any(stop.flags for stop in tour.stops)
    ranks = "" if on_meshes else f", {args.ranks} rank{'s' * (args.ranks > 1)}"
    print(
        f"{tour.model} of {runs[0].summary['parameters']:,} parameters, {tour.steps} steps on {tour.data}{ranks}. "
        "Sizes are MB per rank.\n"
    )
    rows = [(_mesh_row if on_meshes else _stage_row)(run) | _outcome(run) for run in runs]
    print(tabulate(rows, "keys", disable_numparse=True, stralign="right"), end="\n\n")
    equal = len({run.weights_hash for run in runs}) == 1
    if equal:
        print(f"{tour.all_stops} ended with the same weights, bit for bit.")
    _illustrate(runs, [stop.title for stop in tour.stops], folder)
    if not equal:
        raise RunError(f"the runs ended with different weights, so one of them is wrong; see {folder}")
    return 0


def _require_memory_for(ranks: int, recipe: str) -> None:
    most = max(min(max(_MOST_RANKS, os.cpu_count() or 1), int(available_memory(ranks) / _BYTES_PER_RANK)), 1)
    if ranks > most:
        raise UsageError(
            f"the tour starts a process for each rank, and this machine has room for {most}, not {ranks:,}. "
            f"To see what so many would cost: minitrain plan --recipe {recipe} --ranks {ranks}"
        )


def _prepare_folder(out: Path | None, overwrite: bool) -> Path:
    if out is None:
        return new_folder("tour")
    claim_folder(out, overwrite)
    for name in (_REPORT, _PICTURE):
        if (out / name).exists() and not holds_a_run(out / "ddp"):
            raise UsageError(
                f"{out} holds no tour, and a tour would replace its {name}; choose another --out"
            )
        (out / name).unlink(missing_ok=True)
    return out


def _train(tour: Tour, stop: Stop, out: Path) -> StoredRun:
    """Shows the command, so that any stop of the tour can be repeated alone."""
    command = f"-m minitrain.{stop.stage} {tour.flags} {stop.flags} --trace".split()
    print(f"mpirun -n {stop.ranks} python {shlex.join(command)}", file=sys.stderr, flush=True)
    job = run_ranks(stop.ranks, [*command, f"--out={out}", "--overwrite"])
    if job.returncode:
        message = job.stderr.rpartition("minitrain: error: ")[2].strip() or job.stdout.strip()
        raise (UsageError if job.returncode == 2 else RunError)(f"{stop.name} failed: {message}")
    return read_run(out)


def _stage_row(run: StoredRun) -> dict[str, str]:
    assert run.costs
    sizes = {
        "model\nstate": run.costs.state,
        "its\nformula": sum(run.costs.memory_formula.values()),
        "state +\nbuffers": run.costs.memory["peak"],
        "sent\nper step": run.costs.sent,
    }
    return {"ZeRO\nstage": run.config["stage"], **_in_megabytes(sizes)}


def _mesh_row(run: StoredRun) -> dict[str, str]:
    assert run.costs and run.layout
    sizes = {
        "model\nstate": run.costs.state,
        "acti-\nvations": run.costs.memory["activations"],
        "sent to\nreplicas": run.costs.sent_by_group["data"],
        "to\npipeline": run.costs.sent_by_group["pipeline"],
        "to\ntensor": run.costs.sent_by_group["tensor"],
    }
    if run.config["recipe"] == "llama":
        sizes["round\nthe ring"] = run.costs.sent_by_group.get("context", 0)
        sizes["to\nexperts"] = run.costs.sent_by_group.get("experts", 0)
        sizes["sent to\nreplicas"] += run.costs.sent_by_group.get("expert_replicas", 0)
    return {"\nmesh": run.layout.label, "ZeRO\nstage": run.config["stage"], **_in_megabytes(sizes)}


def _in_megabytes(sizes: dict[str, float]) -> dict[str, str]:
    return {label: figure(size, ",.2f", 1e6) for label, size in sizes.items()}


def _outcome(run: StoredRun) -> dict[str, str]:
    score = "accuracy" if run.config["recipe"] == "mlp" else "loss"
    return {
        "ms\nper step": figure(1e3 * run.config["batch_size"] / run.samples_per_second, ",.1f"),
        f"test\n{score}": figure(run.last_test(score), ".4f"),
        "weights\nSHA-256": run.weights_hash[:10],
    }


def _illustrate(runs: list[StoredRun], titles: list[str], folder: Path) -> None:
    try:
        page = render(runs)
    except UsageError as error:  # No matplotlib: the table is still worth having.
        print(f"No pictures: {error}\nThen run: minitrain report {shlex.quote(str(folder))}")
        return
    from minitrain.report.tour_picture import write_picture

    write_text(folder / _REPORT, page)
    write_picture(runs, titles, folder / _PICTURE)
    print(f"Picture: {folder / _PICTURE}\nReport: {folder / _REPORT}")

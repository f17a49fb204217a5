"""Set `minitrain plan` beside real runs: bytes for every recipe and, as root, step time on a slow link.

The step time's inputs are measured apart from the runs it predicts: the link with bare MPI calls, and the
compute rate in one process.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from benchmarks.timing import emit, median_seconds, results
from benchmarks.two_hosts import two_hosts
from minitrain.cli import main as command_line
from minitrain.cli import train
from minitrain.comm.supervision.mpi_library import start_mpi
from minitrain.comm.supervision.spawn import run_ranks
from minitrain.parallel.schedules import SCHEDULES
from minitrain.recipes.assembly import recipe_trainer
from minitrain.recipes.catalogue import RECIPES, recipe_settings
from minitrain.runs.folder import SUMMARY, read_json
from minitrain.train.settings import CHOICES

Errors = dict[tuple[str, str], dict[str, float]]

STAGES = CHOICES["stage"]
TOLERANCES = {"state": 0.02, "traffic": 0.02, "peak": 0.02, "activations": 0.1}
MESH_TOLERANCES = dict.fromkeys(TOLERANCES, 0.05)
_GROUPS = ("data", "pipeline", "tensor", "context", "experts", "expert_replicas")
_FIGURES = {
    "state": [("model_state_bytes", "")],
    "traffic": [
        ("bytes_sent_per_step", ""),
        *(("bytes_sent_by_group", g) for g in _GROUPS),
    ],
    "peak": [("memory_bytes", "peak")],
    "activations": [("memory_bytes", "activations")],
}
TIME_TOLERANCE = 0.25
EVERY_RECIPE = [f"--recipe {name} --batch-size 8" for name in RECIPES]
RECOMPUTING = [f"{case} --recompute --dropout 0.1" for case in EVERY_RECIPE]
_GPT = "--recipe gpt --width 64 --context 16"
_LLAMA = "--recipe llama --width 64 --context 16 --kv-heads 2"
MESHES = {
    2: [
        f"{_GPT} --tp-size 2",
        *(f"{_GPT} --pp-size 2 --pipeline {schedule}" for schedule in SCHEDULES),
        f"{_GPT} --tp-size 2 --recompute --dropout 0.1 --precision bf16",
        f"{_GPT} --cp-size 2 --recompute",
        f"{_GPT} --pp-size 2 --lora-rank 5 --precision bf16",
        f"{_LLAMA} --tp-size 2 --optimizer muon",
        f"{_LLAMA} --tp-size 2 --layers 2 --experts 4",
        f"{_LLAMA} --cp-size 2",
        "--recipe mlp --hidden 64,64,33,64 --tp-size 2",
        "--recipe mlx-resnet --batch-size 8 --pp-size 2",
    ],
    3: [f"{_GPT} --layers 6 --pp-size 3 --pipeline {schedule}" for schedule in SCHEDULES],
    4: [f"{_GPT} --tp-size 4", "--recipe mlp --hidden 64,64,64 --tp-size 2 --pp-size 2 --bucket-size 0"],
    8: [
        f"{_GPT} --tp-size 2 --pp-size 2",
        f"{_GPT} --tp-size 2 --pp-size 2 --exact --micro-batch-size 2 --slices 4",
    ],
}

# A step skipped for overflow would gather no parameters, so there is no loss scale.
_ONE_STEP = ["--steps", "1", "--test-samples", "2", "--loss-scale", "0"]
_WIDE, _BATCH, _RATE = (2048,) * 4, 256, "200mbit"
_WORKER = ["-m", "benchmarks.planner", "--worker"]
_FIND_ME = {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}


def plan(flags: str) -> dict[str, dict[str, Any]]:
    """What the command prints for one rank count, by stage."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command_line.main(["plan", "--json", *flags.split()])
    return {row["stage"]: row for row in json.loads(printed.getvalue())}


def byte_errors(cases: Sequence[str], ranks: int, stages: Sequence[str] = STAGES) -> Errors:
    """By case and stage, the relative error of each planned figure, in the pipeline stage where it is largest."""
    errors = {}
    cases = [case if "gpt" in case or "llama" in case else f"{case} --data fake" for case in cases]
    with tempfile.TemporaryDirectory() as folder:
        job = [*_WORKER, "train", folder, json.dumps(cases), *stages]
        _checked(run_ranks(ranks, job, timeout=900, env=_FIND_ME))
        for number, case in enumerate(cases):
            rows = plan(f"{case} --ranks {ranks}")
            for stage in stages:
                summary = read_json(Path(folder, f"{number}-{stage}", SUMMARY))
                errors[case, stage] = _errors(rows[stage], summary)
    return errors


def _errors(row: dict[str, Any], summary: dict[str, Any]) -> dict[str, float]:
    """Each pipeline stage is held to the most that any of its ranks measured."""
    parts, errors = row.get("pipeline_stages", [row]), dict.fromkeys(TOLERANCES, 0.0)
    each = summary["ranks"] // len(parts)
    for number, part in enumerate(parts):
        for name, paths in _FIGURES.items():
            for key, inner in paths:
                found = summary[key][number * each : (number + 1) * each]
                planned = part[key].get(inner, 0) if inner else part[key]
                measured = max(rank.get(inner, 0) if inner else rank for rank in found)
                errors[name] = max(errors[name], abs(planned - measured) / max(measured, 1))
    return errors


def beyond(tolerances: dict[str, float], errors: Errors) -> Errors:
    return {key: error for key, error in errors.items() if any(error[n] > tolerances[n] for n in error)}


def check_bytes(title: str, cases_by_ranks: dict[int, list[str]], tolerances: dict[str, float]) -> bool:
    rows, agrees = [], True
    for ranks, cases in cases_by_ranks.items():
        errors = byte_errors(cases, ranks)
        rows.append([ranks, len(errors), *(max(e[name] for e in errors.values()) for name in tolerances)])
        agrees &= not beyond(tolerances, errors)
    print(f"The planner's largest error, {title}")
    print(tabulate(rows, ["ranks", "runs", *tolerances], floatfmt=".2%"), end="\n\n")
    return agrees


def check_step_time() -> bool:
    (alone,) = _checked(run_ranks(1, [*_WORKER, "time", _BATCH // 2, "ddp"], timeout=300, env=_FIND_ME))
    with two_hosts(rate=_RATE) as hosts:
        (link,) = _checked(hosts.run([*_WORKER, "link"], env=_FIND_ME))
        timed = _checked(hosts.run([*_WORKER, "time", _BATCH, *STAGES], env=_FIND_ME))
    flags = (
        f"--recipe mlp --hidden {','.join(map(str, _WIDE))} --batch-size {_BATCH} --ranks 2 "
        f"--bandwidth {link['bandwidth'] / 1e6:.2f}MB/s --latency {link['latency'] * 1e6:.0f}us "
        f"--samples-per-second {_BATCH // 2 / alone['seconds']:.0f}"
    )
    planned = {stage: row["step_seconds"] for stage, row in plan(flags).items()}
    rows = [
        [t["stage"], planned[t["stage"]], t["seconds"], planned[t["stage"]] / t["seconds"] - 1] for t in timed
    ]
    print(f"\nSeconds a step on a {_RATE} link, beside: minitrain plan {flags}")
    print(tabulate(rows, ["stage", "planned", "measured", "error"], floatfmt=("", ".3f", ".3f", "+.1%")))
    return len(rows) == len(STAGES) and all(abs(row[-1]) <= TIME_TOLERANCE for row in rows)


def _checked(job: subprocess.CompletedProcess[str]) -> list[dict[str, Any]]:
    if job.returncode:
        raise RuntimeError(f"a job ended with status {job.returncode}:\n{job.stderr}")
    return results(job.stdout)


def _train_cases(folder: str, cases: str, *stages: str) -> None:
    """Many runs in one job, since starting the ranks costs more than a step."""
    for number, case in enumerate(json.loads(cases)):
        for stage in stages:
            flags = [*case.split(), *_ONE_STEP, "--out", f"{folder}/{number}-{stage}"]
            if status := train.main(stage, flags):
                sys.exit(status)


def _time_steps(batch_size: str, *stages: str) -> None:
    for stage in stages:
        trainer = recipe_trainer(
            recipe_settings(stage=stage, data="fake", hidden=_WIDE, batch_size=int(batch_size))
        )
        seconds = median_seconds(trainer.step, 3)
        if trainer.comm.rank == 0:
            emit(stage=stage, seconds=seconds)


def _measure_link() -> None:
    """Both ranks send at once, as in a collective."""
    world = start_mpi().COMM_WORLD

    def exchange_seconds(size: int, count: int) -> float:
        mine, theirs, other = np.zeros(size, np.uint8), np.empty(size, np.uint8), 1 - world.rank
        return median_seconds(lambda: world.Sendrecv(mine, other, recvbuf=theirs, source=other), count)

    size = 10**7
    latency, seconds = exchange_seconds(1, 200), exchange_seconds(size, 5)
    if world.rank == 0:
        emit(latency=latency, bandwidth=size / (seconds - latency))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("bytes", "meshes", "time"))
    parser.add_argument("--ranks", type=int, nargs="+", default=(2, 3, 4, 8), help="for the bytes")
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        jobs: dict[str, Any] = {"train": _train_cases, "time": _time_steps, "link": _measure_link}
        jobs[args.worker[0]](*args.worker[1:])
        return 0
    agrees = True
    if args.only in (None, "bytes"):
        cases = dict.fromkeys(args.ranks, EVERY_RECIPE + RECOMPUTING)
        agrees &= check_bytes("over every recipe and stage, with and without --recompute", cases, TOLERANCES)
    if args.only in (None, "meshes"):
        agrees &= check_bytes("on meshes, at every stage", MESHES, MESH_TOLERANCES)
    if args.only is None and os.geteuid() != 0:
        print("\nThe step time was not checked: the throttled link needs root.")
    elif args.only in (None, "time"):
        agrees &= check_step_time()
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())

"""What the guards cost, how time and memory scale, how soon a run starts, and what --overlap gains."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from tabulate import tabulate

from benchmarks.time_minitrain import make_trainer
from benchmarks.timing import RANKS, emit, results
from benchmarks.two_hosts import two_hosts
from minitrain import Communicator, Trainer
from minitrain.comm.supervision.spawn import run_ranks, start_ranks
from minitrain.nn.arrays import Array
from minitrain.recipes.assembly import recipe_trainer
from minitrain.recipes.catalogue import recipe_settings

Rows = list[tuple[str, str]]  # What was measured, and the result.


def in_turn(steps: dict[Any, Callable[[], object]], rounds: int, count: int) -> dict[Any, Array]:
    """The ms per step of each, in every round. A turn is `count` steps, and a first round warms up."""

    def ms_per_step(step: Callable[[], object]) -> float:
        return 1e3 * statistics.median(timeit.repeat(step, "gc.enable()", number=1, repeat=count))

    times = [{name: ms_per_step(step) for name, step in steps.items()} for _ in range(1 + rounds)]
    return {name: np.array([turn[name] for turn in times[1:]]) for name in steps}


def compared(first: Array, second: Array) -> str:
    """The ratio of times is taken within each round."""
    low, median, high = np.percentile(first / second, [25, 50, 75])
    return (
        f"{median:.2f}× ({low:.2f} to {high:.2f}): {np.median(first):.4g} ms against {np.median(second):.4g}"
    )


def guards() -> Rows:
    """Users cannot switch the guards off, so this replaces them with MPI's plain blocking wait."""
    guarded, bare = make_trainer("mlp", 100), make_trainer("mlp", 100)
    bare.comm.guard.agree = lambda call, sends: None  # type: ignore[method-assign]
    bare.comm._link.wait = lambda requests: type(requests[0]).Waitall(requests)
    on, off = in_turn({"on": guarded.step, "off": bare.step}, rounds=15, count=30).values()
    return [
        (f"the default MLP's step on {bare.comm.size} ranks, with the guards over without", compared(on, off))
    ]


def scaling() -> Rows:
    cases: dict[str, tuple[str, str, Any, Any]] = {
        "an MLP's depth": ("mlp", "hidden", (512,) * 8, (512,) * 80),
        "a ResNet's depth": ("mlx-resnet", "arch", "resnet20", "resnet200"),
        "`flax-cnn`'s batch": ("flax-cnn", "batch_size", 128, 1280),
    }
    rows = []
    for name, (workload, setting, usual, tenfold) in cases.items():
        fixed = {"batch_size": 32} if setting == "arch" else {}
        steps = {
            size: make_trainer(workload, 6, **fixed, **{setting: size}).step for size in (tenfold, usual)
        }
        rows.append((f"ten times {name}", compared(*in_turn(steps, rounds=5, count=1).values())))
    return rows


def long_run() -> Rows:
    """Ten times the default run's length, to show that memory does not grow."""
    trainer, megabytes = recipe_trainer(recipe_settings(data="mnist-sample")), []
    for steps in (100, 900, 9000):
        for _ in range(steps):
            trainer.step()
        megabytes.append(f"{psutil.Process().memory_info().rss / 1e6:.1f}")
    return [("resident memory after 100, 1,000 and 10,000 steps", f"{', '.join(megabytes)} MB")]


def buckets() -> Rows:
    trainers = {
        size: make_trainer("mlx-resnet", 4, batch_size=8, bucket_size=size << 10) for size in (0, 128, 512)
    }
    ms, calls = in_turn({size: trainer.step for size, trainer in trainers.items()}, rounds=7, count=3), {}
    for size, trainer in trainers.items():
        trainer.comm.traffic.clear()
        trainer.step()
        calls[size] = sum(traffic.calls for traffic in trainer.comm.traffic.values())
    return [
        (
            f"`--bucket-size {size}KiB` ({calls[size]} collectives) over the default ({calls[512]})",
            compared(ms[size], ms[512]),
        )
        for size in (0, 128)
    ]


def overlapping() -> Rows:
    """A trial at one batch size finds the size at which compute takes as long as communication."""

    def trainer(stage: str, batch_size: int, overlap: bool) -> Trainer:
        return make_trainer("mlp", 4, stage=stage, hidden=(1024,) * 8, batch_size=batch_size, overlap=overlap)

    rows = []
    for stage in ("ddp", "zero3"):
        trial = trainer(stage, 2048, False)
        trial.step()
        trial.comm.traffic.clear()
        whole = timeit.timeit(trial.step, number=1)
        waiting = sum(traffic.seconds for traffic in trial.comm.traffic.values())
        batch_size = trial.comm.all_gather_objects(round(32 * waiting / (whole - waiting)) * 64)[0]
        steps = {overlap: trainer(stage, batch_size, overlap).step for overlap in (False, True)}
        ms = in_turn(steps, rounds=3, count=1)
        rows.append(
            (f"{stage} at batch {batch_size:,}, without `--overlap` over with", compared(*ms.values()))
        )
    return rows


def start_up() -> Rows:
    times = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as out:
            log, start = Path(out, "metrics.jsonl"), time.perf_counter()
            with start_ranks(4, ["-m", "minitrain.zero3", "--out", out, "--steps", 2]) as job:
                while job.poll() is None and not (log.exists() and log.stat().st_size):
                    time.sleep(0.01)
                times.append(time.perf_counter() - start)
                if job.wait():
                    raise SystemExit(job.communicate()[1])
    return [
        ("the default command on 4 ranks, to the end of its first step", f"{statistics.median(times):.1f} s")
    ]


ON_RANKS = {function.__name__: function for function in (guards, scaling, long_run, buckets, overlapping)}


def rows_of(job: "subprocess.CompletedProcess[str]") -> Rows:
    if job.returncode:
        sys.exit(job.stderr)
    return [row for result in results(job.stdout) for row in result["rows"]]


def measure(name: str, ranks: int | None, rate: str) -> Rows:
    arguments = ["-m", "benchmarks.costs", "--as-rank", name]
    if name == "start_up":
        return start_up()
    if name != "overlapping":
        counts = [ranks] if ranks else [RANKS, 4, 8] if name == "guards" else [RANKS]
        return [row for count in counts for row in rows_of(run_ranks(count, arguments))]
    if os.geteuid():
        return [("`--overlap`", "not measured: making a throttled link needs root")]
    with two_hosts(rate=rate) as hosts:
        return rows_of(hosts.run(arguments, timeout=600))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["start_up", *ON_RANKS], default=["start_up", *ON_RANKS])
    parser.add_argument("--ranks", type=int, help="default: 2, and for the guards also 4 and 8")
    parser.add_argument("--rate", default="200mbit", help="of the link on which --overlap is measured")
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    args = parser.parse_args()
    rows: Rows = []
    if args.as_rank:
        rows = ON_RANKS[args.as_rank]()
        if Communicator().rank == 0:
            emit(rows=rows)
        return
    try:
        for name in args.only:
            print(f"measuring {name}", file=sys.stderr, flush=True)
            rows += measure(name, args.ranks, args.rate)
    finally:  # A row that fails, or Ctrl-C, does not cost the rows before it.
        print(tabulate(rows, ["what", "median (quartiles)"], "github"))


if __name__ == "__main__":
    main()

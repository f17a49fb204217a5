"""What the guards cost, how time and memory scale, how soon a run starts, and what --overlap gains."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.time_minitrain import make_trainer
from benchmarks.timing import RANKS, median_seconds
from benchmarks.two_hosts import two_hosts
from minitrain import Communicator, Trainer
from minitrain.comm.supervision.spawn import run_ranks, start_ranks
from minitrain.recipes.assembly import recipe_trainer
from minitrain.recipes.catalogue import recipe_settings


def in_turn(steps: dict[Any, Callable[[], object]], rounds: int, count: int) -> dict[Any, float]:
    """Median ms of each, measured in alternation."""
    times = [{name: median_seconds(step, count) for name, step in steps.items()} for _ in range(rounds)]
    return {name: 1e3 * statistics.median(turn[name] for turn in times) for name in steps}


def guards() -> str:
    """Users cannot switch the guards off, so this replaces them with MPI's plain blocking wait."""
    guarded, bare = make_trainer("mlp", 100), make_trainer("mlp", 100)
    bare.comm.guard.agree = lambda call, sends: None  # type: ignore[method-assign]
    bare.comm._link.wait = lambda requests: type(requests[0]).Waitall(requests)
    ms = in_turn({"on": guarded.step, "off": bare.step}, rounds=15, count=50)
    return (
        f"guards on {bare.comm.size} ranks: {ms['on']:.3f} ms a step with, {ms['off']:.3f} without: "
        f"{ms['on'] / ms['off'] - 1:+.1%}"
    )


def scaling() -> str:
    cases: dict[str, tuple[str, str, Any, Any]] = {
        "MLP depth": ("mlp", "hidden", (512,) * 8, (512,) * 80),
        "ResNet depth": ("mlx-resnet", "arch", "resnet20", "resnet200"),
        "flax-cnn batch": ("flax-cnn", "batch_size", 128, 1280),
    }
    lines = []
    for name, (workload, setting, usual, tenfold) in cases.items():
        fixed = {"batch_size": 32} if setting == "arch" else {}
        steps = {
            size: make_trainer(workload, 4, **fixed, **{setting: size}).step for size in (usual, tenfold)
        }
        small, large = in_turn(steps, rounds=3, count=1).values()
        lines.append(f"{name} × 10: {small:.1f} to {large:.1f} ms a step, × {large / small:.1f}")
    return "\n".join(lines)


def long_run() -> str:
    """Ten times the default run's length, to show that memory does not grow."""
    trainer, lines = recipe_trainer(recipe_settings(data="mnist-sample")), []
    for done, steps in ((0, 100), (100, 1000), (1000, 10_000)):
        for _ in range(steps - done):
            trainer.step()
        lines.append(f"after {steps:,} steps: {psutil.Process().memory_info().rss / 1e6:.1f} MB resident")
    return "\n".join(lines)


def buckets() -> str:
    trainers = {
        size: make_trainer("mlx-resnet", 4, batch_size=8, bucket_size=size << 10) for size in (0, 128, 512)
    }
    ms, lines = in_turn({size: trainer.step for size, trainer in trainers.items()}, rounds=3, count=5), []
    for size, trainer in trainers.items():
        trainer.comm.traffic.clear()
        trainer.step()
        calls = sum(traffic.calls for traffic in trainer.comm.traffic.values())
        lines.append(
            f"ResNet-20 at batch 8, {size} KiB buckets: {calls} collectives, {ms[size]:.1f} ms a step"
        )
    return "\n".join(lines)


def overlapping() -> str:
    """A trial at one batch size finds the size at which compute takes as long as communication."""

    def trainer(stage: str, batch_size: int, overlap: bool) -> Trainer:
        return make_trainer("mlp", 4, stage=stage, hidden=(1024,) * 8, batch_size=batch_size, overlap=overlap)

    def ms_communicating(trainer: Trainer) -> float:
        return 1e3 * sum(t.seconds for t in trainer.comm.traffic.values()) / trainer.engine.position.step

    lines = []
    for stage in ("ddp", "zero3"):
        trial = trainer(stage, 2048, False)
        whole, waiting = 1e3 * median_seconds(trial.step, 1), ms_communicating(trial)
        batch_size = trial.comm.all_gather_objects(round(32 * waiting / (whole - waiting)) * 64)[0]
        plain, overlapped = (trainer(stage, batch_size, overlap) for overlap in (False, True))
        ms = in_turn({"plain": plain.step, "overlapped": overlapped.step}, rounds=2, count=2)
        lines.append(
            f"{stage} at batch {batch_size}: {ms['plain']:.0f} ms a step, {ms_communicating(plain):.0f} of them "
            f"communicating; {ms['overlapped']:.0f} with --overlap: {ms['plain'] / ms['overlapped']:.2f}×"
        )
    return "\n".join(lines)


def start_up() -> str:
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
    return f"the default command on 4 ranks ends its first step after {statistics.median(times):.2f} s"


ON_RANKS = {function.__name__: function for function in (guards, scaling, long_run, buckets, overlapping)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*ON_RANKS, "start_up"], default=[*ON_RANKS, "start_up"])
    parser.add_argument("--ranks", type=int, default=RANKS)
    parser.add_argument("--rate", default="200mbit", help="of the link on which --overlap is measured")
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        text = ON_RANKS[args.as_rank]()
        print(text if Communicator().rank == 0 else "", end="")
        return
    for name in args.only:
        arguments = ["-m", "benchmarks.costs", "--as-rank", name]
        if name == "start_up":
            print(start_up())
            continue
        if name != "overlapping":
            job = run_ranks(args.ranks, arguments)
        elif os.geteuid() == 0:
            with two_hosts(rate=args.rate) as hosts:
                job = hosts.run(arguments, timeout=600)
        else:
            print("--overlap was not measured: making a throttled link needs root")
            continue
        if job.returncode:
            sys.exit(job.stderr)
        print(job.stdout, flush=True)


if __name__ == "__main__":
    main()

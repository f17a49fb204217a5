"""Programs that take turns at a few steps each, so that a machine whose speed drifts treats them alike.

All of them stay alive. Between its turns, each rank of a program sleeps in a read from a named pipe.
"""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.timing import emit, results
from minitrain.machine import peak_resident_bytes

_WARM_UP_TURNS = 1
# One thread, and for every program the allocator settings that minitrain.machine gives to ours.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_ARENA_MAX": "1",
}


class Clock:
    """A timed program's side. Every rank calls `tick` once per step, `ticks` times in all.

    In a turn of several steps the first is not timed: it fills the caches that the other programs emptied.
    """

    def __init__(self, steps_per_turn: int, rank: int, processes: int, version: str = "") -> None:
        self.ticks = int(os.environ["TURNS"]) * steps_per_turn + 1
        self._steps_per_turn = steps_per_turn
        self._rank = rank
        self._about = {"processes": processes, "version": version}
        self._pipe = os.open(os.environ["TURN_PIPE"], os.O_RDONLY)
        self._times: list[float] = []

    def tick(self) -> None:
        self._times.append(time.perf_counter())
        if len(self._times) > self._steps_per_turn:
            if self._rank == 0:
                steps = [end - start for start, end in pairwise(self._times)]
                seconds = statistics.median(steps[1:] or steps)
                emit(seconds=seconds, megabytes=peak_resident_bytes() / 1e6, **self._about)
            os.read(self._pipe, 1)
            self._times = [time.perf_counter()]

    def run(self, step: Callable[[], object]) -> None:
        self.tick()
        for _ in range(self.ticks - 1):
            step()
            self.tick()


class _Program:
    def __init__(self, command: list[str], turns: int, stack: ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.mkfifo(folder / "pipe")
        self._errors = folder / "errors"
        self._pipe = os.open(folder / "pipe", os.O_RDWR)
        settings = _ENVIRONMENT | {"TURNS": str(turns), "TURN_PIPE": str(folder / "pipe")}
        with self._errors.open("w") as errors:
            self._job = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, text=True, env=os.environ | settings
            )
        stack.enter_context(self._job)
        stack.callback(os.close, self._pipe)  # From then on no read waits, so the program runs to its end.
        self._sleeping = 0

    def take_turn(self) -> dict[str, Any]:
        os.write(self._pipe, bytes(self._sleeping))
        for line in self._job.stdout or ():
            for result in results(line):
                self._sleeping = result["processes"]
                return result
        raise SystemExit(f"{self._job.args!r} failed:\n{self._errors.read_text()}")


def take_turns(commands: dict[str, list[str]], rounds: int) -> dict[str, list[dict[str, Any]]]:
    """Each program's result in every round: its median step in "seconds", and its peak in "megabytes"."""
    turns = _WARM_UP_TURNS + rounds
    with ExitStack() as stack:
        programs = {name: _Program(command, turns, stack) for name, command in commands.items()}
        found = [{name: program.take_turn() for name, program in programs.items()} for _ in range(turns)]
    return {name: [turn[name] for turn in found[_WARM_UP_TURNS:]] for name in commands}

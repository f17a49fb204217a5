"""When each pass of a pipeline schedule runs, given how long each takes.

A rank runs its instructions in order. Each starts when the rank is free and the result that it needs has arrived.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minitrain.errors import UsageError
from minitrain.parallel.schedules import (
    BACKWARD,
    FORWARD,
    WEIGHTS,
    Instruction,
    Instructions,
    stage_ranks,
    waits_for,
)


class PassTimes(NamedTuple):
    """Of one pipeline stage, for one micro-batch. In a schedule without W passes, B takes `backward + weights`."""

    forward: float
    backward: float
    weights: float


class TimedPass(NamedTuple):
    instruction: Instruction
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    passes: list[list[TimedPass]]  # One list for each rank.

    @property
    def seconds(self) -> float:
        return max(own[-1].end for own in self.passes)

    @property
    def idle_seconds(self) -> float:
        """Of the busiest rank. This is the pipeline's bubble."""
        return self.seconds - max(sum(each.end - each.start for each in own) for own in self.passes)

    @property
    def idle_share(self) -> float:
        return self.idle_seconds / self.seconds


def simulate(schedule: Instructions, times: Sequence[PassTimes], message: float = 0.0) -> Timeline:
    """`times` has an entry for each pipeline stage. A result reaches another rank `message` later."""
    homes = stage_ranks(schedule)
    if len(times) != len(homes):
        raise UsageError(f"the schedule has {len(homes)} pipeline stages, but {len(times)} have times")
    is_split = any(instruction.kind == WEIGHTS for instruction in schedule[0])
    durations = [{FORWARD: f, BACKWARD: b if is_split else b + w, WEIGHTS: w} for f, b, w in times]
    timed: list[list[TimedPass]] = [[] for _ in schedule]
    ends: dict[Instruction, float] = {}
    blocked: dict[Instruction, list[int]] = {}  # The ranks that wait for each pass.
    runnable = list(range(len(schedule)))
    while runnable:
        rank = runnable.pop()
        done = timed[rank]
        while len(done) < len(schedule[rank]):
            instruction = schedule[rank][len(done)]
            start = done[-1].end if done else 0.0
            if needed := waits_for(instruction, len(homes)):
                if needed not in ends:
                    blocked.setdefault(needed, []).append(rank)
                    break
                start = max(start, ends[needed] + message * (homes[needed.stage] != rank))
            ends[instruction] = start + durations[instruction.stage][instruction.kind]
            done.append(TimedPass(instruction, start, ends[instruction]))
            runnable += blocked.pop(instruction, ())
    if blocked:
        raise UsageError(f"the schedule cannot finish: a rank waits for ever for {next(iter(blocked))}")
    return Timeline(timed)

"""From the `pipeline` option, which is a name, a function or a file, to the checked instructions of a step."""

import os
import re
from pathlib import Path

from minitrain import validation
from minitrain.engine.guards.schedules import checked_schedule
from minitrain.errors import UsageError
from minitrain.parallel.schedules import (
    SCHEDULES,
    WEIGHTS,
    Instruction,
    Instructions,
    Schedule,
    first_micro_batches,
    stage_ranks,
)

ScheduleSource = str | os.PathLike[str] | Schedule


class PipelinePlan:
    """A schedule on so many ranks. Its instructions also say which rank holds each pipeline stage."""

    def __init__(self, source: ScheduleSource, ranks: int, virtual_stages: int | None = None) -> None:
        self.ranks = ranks
        self._virtual_stages = virtual_stages or (2 if source == "interleaved" else 1)
        self._known: dict[int, Instructions] = {}
        if ranks == 1:  # There is no pipeline, whatever a resumed run once had.
            source, self._virtual_stages, virtual_stages = _accumulation, 1, None
        self._schedule, usual_count = _schedule_of(source, ranks)
        usual = checked_schedule(self._schedule(ranks, usual_count, self._virtual_stages), ranks)
        self.stage_ranks = stage_ranks(usual)
        self.has_weight_passes = _has_weight_passes(usual)
        if virtual_stages and len(self.stage_ranks) != ranks * virtual_stages:
            raise UsageError(
                f"this schedule has {len(self.stage_ranks)} pipeline stages on {ranks} ranks, so it cannot have "
                f"--virtual-stages {virtual_stages}; --pipeline interleaved can"
            )

    def instructions(self, micro_batches: int) -> Instructions:
        """Every rank's list for a step of so many micro-batches per replica."""
        if micro_batches not in self._known:
            lists = self._schedule(self.ranks, micro_batches, self._virtual_stages)
            lists = checked_schedule(lists, self.ranks, micro_batches)
            if (stage_ranks(lists), _has_weight_passes(lists)) != (self.stage_ranks, self.has_weight_passes):
                raise UsageError(
                    f"for {micro_batches} micro-batches the schedule places the pipeline stages otherwise, or "
                    "differs in having W passes. Both must be the same for any number"
                )
            self._known[micro_batches] = lists
        return self._known[micro_batches]


def schedule_name(source: ScheduleSource) -> str:
    return getattr(source, "__name__", type(source).__name__) if callable(source) else os.fspath(source)


def read_schedule(path: Path) -> Instructions:
    """A line for each rank, of words such as F3@1: forward, micro-batch 3, stage 1. F3 is at the rank's own number."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise UsageError(f"the schedule in {path} cannot be read: {cause}") from None
    schedule: Instructions = []
    for number, line in enumerate(text.splitlines(), 1):
        own = []
        for word in line.partition("#")[0].replace(",", " ").split():
            if not (found := re.fullmatch(r"([FBW])([0-9]{1,9})(?:@([0-9]{1,9}))?", word)):
                raise UsageError(f"{path}, line {number}: {word!r} is no instruction such as F3 or B3@1")
            own.append(Instruction(found[1], int(found[2]), int(found[3] or len(schedule))))
        schedule += [own] if own else []
    return schedule


def _accumulation(ranks: int, micro_batches: int, virtual_stages: int) -> Instructions:
    """On one rank, forward and at once backward. That is 1F1B, but it must work before a student has written 1F1B."""
    return [[Instruction(kind, number, 0) for number in range(micro_batches) for kind in "FB"]]


def _schedule_of(source: ScheduleSource, ranks: int) -> tuple[Schedule, int]:
    """The function, and a number of micro-batches to try it with."""
    if callable(source):
        return source, 4 * ranks
    if isinstance(source, str) and source in SCHEDULES:
        return SCHEDULES[source], 1
    is_file = isinstance(source, str | os.PathLike) and os.path.exists(source)
    validation.require("--pipeline", source, is_file, f"one of {', '.join(SCHEDULES)}, or a file that exists")
    written = read_schedule(Path(source))
    count = 1 + max((instruction.micro_batch for own in written for instruction in own), default=0)

    def from_file(ranks: int, micro_batches: int, virtual_stages: int) -> Instructions:
        """A short last batch leaves out the micro-batches that it does not have."""
        if micro_batches > count:
            raise UsageError(
                f"{source} schedules {count} micro-batches, but a replica has {micro_batches} in a step; "
                "give a larger --micro-batch-size"
            )
        return first_micro_batches(written, micro_batches)

    return from_file, count


def _has_weight_passes(schedule: Instructions) -> bool:
    return any(instruction.kind == WEIGHTS for instruction in schedule[0])

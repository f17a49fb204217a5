"""Check a pipeline schedule before any of it runs: left to MPI, a faulty one would hang or train wrongly."""

from collections import deque
from numbers import Integral
from typing import Any

from minitrain.errors import UsageError
from minitrain.parallel.schedules import BACKWARD, FORWARD, WEIGHTS, Instruction, Instructions, waits_for


def checked_schedule(schedule: Any, ranks: int, micro_batches: int | None = None) -> Instructions:
    """The schedule as lists of Instructions, if each pass stands once, in an order that can run."""
    lists = _as_instructions(schedule, ranks)
    latest = max((each for own in lists for each in own), key=lambda each: each.micro_batch)
    if micro_batches is not None and latest.micro_batch >= micro_batches:
        raise UsageError(
            f"the schedule has {latest}, but the step's micro-batches are 0 to {micro_batches - 1}"
        )
    stages = _require_every_pass(lists, micro_batches or latest.micro_batch + 1)
    _require_order(lists)
    _require_no_deadlock(lists, stages)
    return lists


def _as_instructions(schedule: Any, ranks: int) -> Instructions:
    if not isinstance(schedule, list | tuple) or len(schedule) != ranks:
        found = len(schedule) if isinstance(schedule, list | tuple) else f"a {type(schedule).__name__}"
        raise UsageError(f"the schedule needs a list for each of the {ranks} pipeline ranks, but has {found}")
    lists: Instructions = [[] for _ in schedule]
    for rank, own in enumerate(schedule):
        for each in own:
            is_triple = isinstance(each, list | tuple) and len(each) == 3
            if not is_triple or each[0] not in (FORWARD, BACKWARD, WEIGHTS) or not _are_counts(each[1:]):
                raise UsageError(f"rank {rank} has {each!r}, which is not (F, B or W; micro-batch; stage)")
            lists[rank].append(Instruction(each[0], int(each[1]), int(each[2])))
        if not lists[rank]:
            raise UsageError(f"the schedule gives rank {rank} nothing to do")
    return lists


def _are_counts(values: Any) -> bool:
    return all(isinstance(value, Integral) and int(value) >= 0 for value in values)


def _require_every_pass(schedule: Instructions, micro_batches: int) -> int:
    """Returns the number of pipeline stages."""
    seen: set[Instruction] = set()
    homes: dict[int, int] = {}
    for rank, own in enumerate(schedule):
        for instruction in own:
            if (home := homes.setdefault(instruction.stage, rank)) != rank:
                raise UsageError(
                    f"rank {rank} has {instruction}, but pipeline stage {instruction.stage} is on rank {home}"
                )
            if instruction in seen:
                raise UsageError(f"rank {rank} has {instruction} twice")
            seen.add(instruction)
    kinds = FORWARD + BACKWARD + WEIGHTS * any(instruction.kind == WEIGHTS for instruction in seen)
    for stage in range(max(homes) + 1):
        for instruction in (Instruction(kind, k, stage) for kind in kinds for k in range(micro_batches)):
            if instruction not in seen:
                raise UsageError(f"the schedule lacks {instruction}")
    return len(homes)


def _require_order(schedule: Instructions) -> None:
    for rank, own in enumerate(schedule):
        done: set[Instruction] = set()
        for instruction in own:
            kind, number, stage = instruction
            if kind != FORWARD:
                needed = Instruction(FORWARD if kind == BACKWARD else BACKWARD, number, stage)
                if needed not in done:
                    raise UsageError(f"rank {rank} has {instruction} before {needed}, whose result it needs")
                if number and (earlier := Instruction(kind, number - 1, stage)) not in done:
                    raise UsageError(
                        f"rank {rank} has {instruction} before {earlier}. Gradients must be added in ascending "
                        "order of micro-batch, or their bits would depend on the schedule"
                    )
            done.add(instruction)


def _require_no_deadlock(schedule: Instructions, stages: int) -> None:
    """Let each rank go as far as it can, until none can go on."""
    remaining = [deque(own) for own in schedule]
    done: set[Instruction | None] = {None}
    while any(remaining):
        before = len(done)
        for own in remaining:
            while own and waits_for(own[0], stages) in done:
                done.add(own.popleft())
        if len(done) == before:
            waiting = [
                f"on rank {rank}, {own[0]} waits for {waits_for(own[0], stages)}"
                for rank, own in enumerate(remaining)
                if own
            ]
            raise UsageError(f"the schedule would deadlock: {'; '.join(waiting)}")

"""Pipeline schedules: for each of P ranks, the list of passes that it runs in a step of m micro-batches.

The model is cut into P·V pipeline stages, V for each rank. Every schedule takes a stage's backward passes in
ascending order of micro-batch. So all of them add the gradients in one order, and give the same bits.

Below, F, B and W are also the times that a rank's whole share of the model takes for one micro-batch.
"""

from collections.abc import Callable
from typing import NamedTuple

FORWARD = "F"
BACKWARD = "B"  # The input's gradient, and the weights' too unless the schedule has W passes.
WEIGHTS = "W"  # The weights' gradient. No other stage waits for it, so it can fill idle time.


class Instruction(NamedTuple):
    kind: str
    micro_batch: int
    stage: int

    def __str__(self) -> str:
        return f"{self.kind}{self.micro_batch}@{self.stage}"


Instructions = list[list[Instruction]]  # One list for each rank.
Schedule = Callable[[int, int, int], Instructions]  # Of P, m and V.


def gpipe(ranks: int, micro_batches: int, virtual_stages: int = 1) -> Instructions:
    """Every forward pass, and then every backward pass (Huang et al., 2019).

    A rank idles for (P − 1)(F + B + W), and holds the activations of all m micro-batches.
    """
    return [_passes(FORWARD, micro_batches, r) + _passes(BACKWARD, micro_batches, r) for r in range(ranks)]


def one_forward_one_backward(ranks: int, micro_batches: int, virtual_stages: int = 1) -> Instructions:
    """1F1B: fill the later stages, and then take turns (Narayanan et al., 2021).

    A rank idles for as long as under GPipe, but rank r holds at most P − r micro-batches.
    """
    return [
        _in_turn(_passes(FORWARD, micro_batches, r), _passes(BACKWARD, micro_batches, r), ranks - 1 - r)
        for r in range(ranks)
    ]


def interleaved(ranks: int, micro_batches: int, virtual_stages: int = 2) -> Instructions:
    """1F1B with stages r, r + P, r + 2P, … on rank r. Shorter stages fill the pipeline V times as fast.

    A rank idles for 1/V as long, and sends V times as much. Rank 0 holds P + (P − 1)/V micro-batches.
    """
    # Micro-batches go through a stage in groups of P. The last group is filled up, and the extra ones left out.
    groups = [range(first, first + ranks) for first in range(0, micro_batches, ranks)]
    schedule = []
    for rank in range(ranks):
        stages = range(rank, ranks * virtual_stages, ranks)
        forwards = [Instruction(FORWARD, k, s) for group in groups for s in stages for k in group]
        backwards = [Instruction(BACKWARD, k, s) for group in groups for s in stages[::-1] for k in group]
        warm_up = 2 * (ranks - 1 - rank) + (virtual_stages - 1) * ranks
        schedule.append(_in_turn(forwards, backwards, warm_up))
    return first_micro_batches(schedule, micro_batches)


def zero_bubble_h1(ranks: int, micro_batches: int, virtual_stages: int = 1) -> Instructions:
    """ZB-H1: 1F1B in which rank r runs its W passes r micro-batches late (Qi et al., 2024).

    Gradients then travel back without waiting for W. A rank idles for (P − 1)(F + B − W), and holds P.
    """
    schedule = []
    for rank, plain in enumerate(one_forward_one_backward(ranks, micro_batches)):
        waiting, own = _passes(WEIGHTS, micro_batches, rank), []
        for instruction in plain:
            own.append(instruction)
            if instruction.kind == BACKWARD and instruction.micro_batch >= rank:
                own.append(waiting.pop(0))
        schedule.append(own + waiting)
    return schedule


SCHEDULES: dict[str, Schedule] = {
    "1f1b": one_forward_one_backward,
    "gpipe": gpipe,
    "interleaved": interleaved,
    "zb-h1": zero_bubble_h1,
}


def waits_for(instruction: Instruction, stages: int) -> Instruction | None:
    """The pass whose result this one needs. Only the first stage's forward passes need none."""
    kind, number, stage = instruction
    if kind == FORWARD:
        return Instruction(FORWARD, number, stage - 1) if stage > 0 else None
    if kind == WEIGHTS:
        return Instruction(BACKWARD, number, stage)
    if stage == stages - 1:
        return Instruction(FORWARD, number, stage)
    return Instruction(BACKWARD, number, stage + 1)


def stage_ranks(schedule: Instructions) -> list[int]:
    """The rank of each pipeline stage: the one that runs its passes."""
    ranks = {instruction.stage: rank for rank, own in enumerate(schedule) for instruction in own}
    return [ranks[stage] for stage in sorted(ranks)]


def most_held(own: list[Instruction]) -> float:
    """The most micro-batches whose activations a rank holds. One stage's are 1/V of a micro-batch's."""
    frees = WEIGHTS if any(instruction.kind == WEIGHTS for instruction in own) else BACKWARD
    held = most = 0
    for instruction in own:
        held += (instruction.kind == FORWARD) - (instruction.kind == frees)
        most = max(most, held)
    return most / len({instruction.stage for instruction in own})


def first_micro_batches(schedule: Instructions, count: int) -> Instructions:
    return [[instruction for instruction in own if instruction.micro_batch < count] for own in schedule]


def _passes(kind: str, micro_batches: int, stage: int) -> list[Instruction]:
    return [Instruction(kind, number, stage) for number in range(micro_batches)]


def _in_turn(forwards: list[Instruction], backwards: list[Instruction], warm_up: int) -> list[Instruction]:
    """`warm_up` forward passes, then one of each kind in turn, then the remaining backward passes."""
    pairs = list(zip(forwards[warm_up:], backwards, strict=False))
    return forwards[:warm_up] + [each for pair in pairs for each in pair] + backwards[len(pairs) :]

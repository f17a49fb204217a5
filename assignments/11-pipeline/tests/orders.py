"""Schedules for the tests, so that your simulator and executor can be tried without yours."""

from harness.checks import random
from minitrain.parallel.schedules import Instruction, waits_for


def parsed(*lines):
    """From a line for each rank, such as "F0 F1 B0 B1". Rank r has stage r."""
    return [[Instruction(w[0], int(w[1:]), rank) for w in line.split()] for rank, line in enumerate(lines)]


def written(instructions):
    return " ".join(str(Instruction(*each)) for each in instructions)


def placements(ranks):
    """The rank of each stage: in a line, twice round, and there and back as in a V."""
    line = list(range(ranks))
    return [line, line + line, line + line[::-1]]


def shuffled(homes, count, kinds, key=0):
    """A random schedule that can run. Only its B and W passes take the micro-batches in ascending order."""
    rng, schedule, done = random("order", homes, count, kinds, key), [[] for _ in set(homes)], {None}
    left = [Instruction(kind, k, s) for kind in kinds for k in range(count) for s in range(len(homes))]
    while left:
        ready = [
            each
            for each in left
            if waits_for(each, len(homes)) in done
            and (each.kind == "F" or not each.micro_batch or (each[0], each[1] - 1, each[2]) in done)
        ]
        chosen = ready[rng.integers(len(ready))]
        left.remove(chosen)
        done.add(chosen)
        schedule[homes[chosen.stage]].append(chosen)
    return schedule


def steps_taken(schedule):
    """If every pass takes one step, and each rank has one stage. None for a deadlock."""
    left, done, steps = [list(own) for own in schedule], {None}, 0
    while any(left):
        ready = [own for own in left if own and waits_for(own[0], len(left)) in done]
        if not ready:
            return None
        done |= {own.pop(0) for own in ready}
        steps += 1
    return steps

"""Your two plans and your schedule."""

from problem import Plan

from minitrain.parallel.schedules import Instruction, waits_for


def built_in_plan():
    """Your best Plan with one of the built-in schedules, given by its name."""
    return Plan(tp_size=4, cp_size=2, pp_size=8, zero_stage="zero1", schedule="interleaved", virtual_stages=5)


def my_schedule(ranks, micro_batches, virtual_stages=1):
    """A list of Instructions for each rank. It places the stages itself, and may ignore `virtual_stages`."""
    # Rank r has stages r and r + P. Simulate the step, and always run the pass that can start soonest.
    homes = [*range(ranks), *range(ranks)]
    stages, seconds, room = len(homes), {"F": 26, "B": 29.6, "W": 18.8}, 3 * ranks - 1
    upcoming = {(kind, stage): 0 for kind in "BFW" for stage in range(stages)}
    schedule, free, held, ends = [[] for _ in range(ranks)], [0] * ranks, [0] * ranks, {None: 0}
    for _ in range(3 * stages * micro_batches):
        ready = []
        for (kind, stage), number in upcoming.items():
            each, rank = Instruction(kind, number, stage), homes[stage]
            needed = waits_for(each, stages)
            # The first stage leaves a place for the second, or nothing could ever be freed.
            has_room = kind != "F" or held[rank] < room - (stage < ranks)
            if number < micro_batches and needed in ends and has_room:
                ready.append((max(free[rank], ends[needed]), "BFW".index(kind), number, each))
        start, _, _, each = min(ready)
        rank, head = homes[each.stage], 1.07 if each.stage == stages - 1 else 1
        free[rank] = ends[each] = start + seconds[each.kind] * head
        held[rank] += {"F": 1, "B": 0, "W": -1}[each.kind]
        upcoming[each.kind, each.stage] += 1
        schedule[rank].append(each)
    return schedule


def own_plan():
    """Your best Plan with `schedule=my_schedule`."""
    return Plan(tp_size=4, cp_size=2, pp_size=8, zero_stage="zero1", schedule=my_schedule)

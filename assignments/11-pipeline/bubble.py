"""A pipeline on paper: when each pass runs, if messages take no time and never hold up their sender."""

from minitrain.parallel.schedules import BACKWARD, FORWARD, WEIGHTS


def end_times(schedule, seconds):
    """{instruction: when that pass ends}, if each starts as early as it can, from time 0.

    `schedule[rank]` is a list of Instructions, and a pass takes `seconds[kind][stage]`. Raises ValueError if the
    ranks would wait for ever.
    """
    last_stage = len(seconds["F"]) - 1
    ends, free, done = {}, [0] * len(schedule), [0] * len(schedule)
    while len(ends) < sum(map(len, schedule)):
        known = len(ends)
        for rank, own in enumerate(schedule):
            for instruction in own[done[rank] :]:
                kind, number, stage = instruction
                if kind == "F":
                    needed = [("F", number, stage - 1)] if stage > 0 else []
                elif kind == "B":
                    needed = [("B", number, stage + 1) if stage < last_stage else ("F", number, stage)]
                else:
                    needed = [("B", number, stage)]
                if not all(other in ends for other in needed):
                    break
                start = max([free[rank], *(ends[other] for other in needed)])
                free[rank] = ends[instruction] = start + seconds[kind][stage]
                done[rank] += 1
        if len(ends) == known:
            raise ValueError("the ranks wait for each other")
    return ends


def drawing(schedule, seconds):
    """For whole seconds: a row for each rank, with digits for F, letters for B and capitals for W."""
    ends, rows = end_times(schedule, seconds), []
    marks = {FORWARD: "0123456789", BACKWARD: "abcdefghij", WEIGHTS: "ABCDEFGHIJ"}
    for rank, own in enumerate(schedule):
        row = ["."] * int(max(ends.values()))
        for kind, number, stage in own:
            end, length = int(ends[kind, number, stage]), seconds[kind][stage]
            row[end - length : end] = marks[kind][number % 10] * length
        rows.append(f"rank {rank}  {''.join(row)}")
    return "\n".join(rows)

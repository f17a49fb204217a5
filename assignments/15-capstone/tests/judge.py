"""Turn a broken rule into a failure that says which."""

from contextlib import contextmanager

from design import built_in_plan, my_schedule, own_plan
from problem import CLUSTER, simulated

from harness.checks import expect, remember
from minitrain.engine.guards.schedules import checked_schedule
from minitrain.errors import UsageError
from minitrain.parallel.schedules import stage_ranks


@contextmanager
def within_the_rules(what):
    try:
        yield
    except UsageError as error:
        expect(False, f"{what} is not allowed: {error}.")


def fitting(name, plan):
    """The figures of a plan that keeps the rules and fits."""
    with within_the_rules(name):
        row = simulated(plan).row()
    parts = ", ".join(f"{kind} {size / 1e9:.1f}" for kind, size in row["memory_bytes"].items())
    problem = (
        f"{name} needs {row['needed_bytes'] / 1e9:.2f} GB on a GPU of {CLUSTER.memory / 1e9:g}: {parts}."
    )
    likely = "too many activations are in flight."
    if row["model_state_bytes"] > 0.75 * CLUSTER.memory:
        likely = "the model's state is spread over too few GPUs."
    expect(row["fits"], problem, likely)
    return row


def built_in():
    plan = built_in_plan()
    expect(
        not callable(getattr(plan, "schedule", "")),
        "built_in_plan must give a schedule's name, not a function.",
    )
    return fitting("built_in_plan", plan)


def own():
    plan = own_plan()
    expect(
        getattr(plan, "schedule", None) is my_schedule, "own_plan must be a Plan with schedule=my_schedule."
    )
    row = fitting("own_plan", plan)
    expect(plan.pp_size > 1, "own_plan has no pipeline, so it does not use your schedule.")
    return row


def check_time(row, limit):
    losses = {f"the {name} group's traffic": seconds for name, seconds in row["seconds_by_group"].items()}
    losses["the bubble"] = row["bubble_seconds"]
    worst = max(losses, key=losses.__getitem__)
    problem = (
        f"The step takes {row['step_seconds']:.3f} s, and may take {limit:.2f}. It computes for "
        f"{row['compute_seconds']:.3f} s. The largest loss is {worst}, with {losses[worst]:.3f} s."
    )
    expect(row["step_seconds"] <= limit, problem)


def checked(ranks, counts):
    """my_schedule for each of these numbers of micro-batches."""
    schedules = []
    for count in counts:
        with within_the_rules(f"my_schedule({ranks}, {count})"):
            schedules.append(checked_schedule(my_schedule(ranks, count, 1), ranks, count))
    forms = {(tuple(stage_ranks(each)), any(kind == "W" for kind, _, _ in each[0])) for each in schedules}
    rule = remember(
        "a model is placed once, so the stages' ranks and the use of W passes must not depend on m."
    )
    expect(len(forms) == 1, f"On {ranks} ranks, the schedule changes its form between m = {counts}.", rule)
    for each in schedules:
        expect(
            len(stage_ranks(each)) <= 10 * ranks,
            f"On {ranks} ranks there may be at most {10 * ranks} stages.",
        )
    return schedules

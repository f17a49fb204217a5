"""The capstone's thresholds are claims about the simulator, which a change of its cost model could make untrue."""

import runpy
from dataclasses import replace
from itertools import product

import pytest

from minitrain.course.catalogue import find_assignment
from minitrain.meter.formulas import SHARDED
from minitrain.parallel.schedules import interleaved

FOLDER = find_assignment("15").folder
PROBLEM = runpy.run_path(str(FOLDER / "problem.py"))


def built_in_plans():
    """Every one that keeps the rules, without recomputation."""
    for p in 1, 2, 4, 8, 16, 32, 64:
        schedules = [("1f1b", None), ("gpipe", None), ("zb-h1", None)]
        schedules += [("interleaved", v) for v in range(1, 82 // p + 1)]
        for (name, v), t, d, b, stage in product(
            schedules if p > 1 else schedules[:1], (1, 2, 4, 8), *[(1, 2, 4, 8, 16)] * 2, SHARDED
        ):
            if t * p * d <= 64 and d * b <= 16 and not (name == "zb-h1" and "gradients" in SHARDED[stage]):
                mesh = {"tp_size": t, "pp_size": p, "replicas": d, "cp_size": 64 // (t * p * d)}
                yield PROBLEM["Plan"](
                    **mesh, micro_batch_size=b, schedule=name, virtual_stages=v, zero_stage=stage
                )


@pytest.mark.slow
def test_no_built_in_schedule_reaches_the_threshold_and_the_best_is_near_it():
    simulated, limit = PROBLEM["simulated"], PROBLEM["BEST_BUILT_IN"] + 0.02
    plans = [plan for plan in built_in_plans() if simulated(plan).least_seconds < limit]
    plans += [
        replace(plan, recompute=True) for plan in plans
    ]  # It makes no plan faster, but may make one fit.
    near = (step for step in map(simulated, plans) if step.least_seconds < limit)
    best = min(step.seconds for step in near if step.needed_bytes <= PROBLEM["CLUSTER"].memory)
    assert PROBLEM["BEST_BUILT_IN"] < best < limit


@pytest.mark.parametrize(("stages_per_rank", "lateness"), [(5, 1), (2, 2)])
def test_the_rule_in_the_hints_reaches_the_target(stages_per_rank, lateness):
    def late_weights(ranks, micro_batches, _):
        schedule = []
        for rank, plain in enumerate(interleaved(ranks, micro_batches, stages_per_rank)):
            own, waiting = [], []
            for each in plain:
                own.append(each)
                if each.kind == "B":
                    waiting.append(each._replace(kind="W"))
                if len(waiting) > lateness * rank:
                    own.append(waiting.pop(0))
            schedule.append(own + waiting)
        return schedule

    plan = PROBLEM["Plan"](tp_size=4, cp_size=2, pp_size=8, zero_stage="zero1", schedule=late_weights)
    step = PROBLEM["simulated"](plan)
    assert step.seconds <= PROBLEM["TARGET"] and step.needed_bytes <= PROBLEM["CLUSTER"].memory
    assert f"| {step.seconds:.2f} |" in (FOLDER / "key.md").read_text()


def test_the_handout_gives_the_thresholds():
    handout = (FOLDER / "handout.md").read_text()
    assert all(
        f"at most {PROBLEM[name]:.2f} s" in handout for name in ("GOOD_MESH", "BEST_BUILT_IN", "TARGET")
    )


@pytest.mark.slow
def test_the_leaderboard_has_a_plan_that_fits_even_if_it_is_too_slow(submission, grade):
    slow = grade(
        "15", submission(15, {"own_plan": "return Plan(tp_size=8, pp_size=8, schedule=my_schedule)"}), "beat"
    )
    seconds, memory = slow["leaderboard"]
    assert slow["score"] == 0 and f"takes {seconds['value']:.3f} s" in slow["tests"]["beat"]["output"]
    assert (seconds["name"], seconds["order"], memory["name"]) == ("Seconds per step", "asc", "GB per GPU")
    too_large = {"own_plan": "return Plan(replicas=4, tp_size=8, pp_size=2, schedule=my_schedule)"}
    assert "leaderboard" not in grade("15", submission(15, too_large, "large"), "beat")

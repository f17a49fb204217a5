"""The capstone's thresholds are claims about the simulator, which a change of its cost model could make untrue."""

import runpy
from itertools import product

import pytest

from minitrain.course.catalogue import find_assignment
from minitrain.errors import UsageError

FOLDER = find_assignment("15").folder
PROBLEM = runpy.run_path(str(FOLDER / "problem.py"))


def built_in_steps():
    """Of every plan that keeps the rules."""
    for t, p, d, b in product((1, 2, 4, 8), (1, 2, 4, 8, 16, 32, 64), *[(1, 2, 4, 8, 16)] * 2):
        if t * p * d > 64 or d * b > 16:
            continue
        sizes = {
            "tp_size": t,
            "pp_size": p,
            "replicas": d,
            "cp_size": 64 // (t * p * d),
            "micro_batch_size": b,
        }
        schedules = [("1f1b", None), ("gpipe", None), ("zb-h1", None)]
        schedules += [("interleaved", v) for v in range(1, 82 // p + 1)]
        for (name, v), stage, again in product(
            schedules if p > 1 else schedules[:1], ("ddp", "zero1", "zero2", "zero3"), (False, True)
        ):
            plan = PROBLEM["Plan"](
                **sizes, schedule=name, virtual_stages=v, zero_stage=stage, recompute=again
            )
            try:
                yield PROBLEM["simulated"](plan)
            except UsageError:
                assert name == "zb-h1" and stage in ("zero2", "zero3")


@pytest.mark.slow
def test_no_built_in_schedule_reaches_the_threshold_and_the_best_is_near_it():
    near = (step for step in built_in_steps() if step.least_seconds < PROBLEM["GOOD_MESH"])
    best = min(step.seconds for step in near if step.needed_bytes <= PROBLEM["CLUSTER"].memory)
    assert PROBLEM["BEST_BUILT_IN"] < best < PROBLEM["BEST_BUILT_IN"] + 0.02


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

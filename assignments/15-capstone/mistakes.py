"""Typical mistakes that the tests must name."""

from minitrain.course.checking import Mistake

MESH = "tp_size=4, cp_size=2, pp_size=8"

MISTAKES = [
    Mistake(
        "eight whole replicas",
        "fit",
        "spread over too few GPUs",
        {"built_in_plan": "return Plan(replicas=8, tp_size=8)"},
    ),
    Mistake(
        "ZeRO-3 over the slow network",
        "mesh",
        "largest loss is the data group's traffic",
        {"built_in_plan": "return Plan(replicas=8, tp_size=8, zero_stage='zero3')"},
        keeps="fit",
    ),
    Mistake(
        "too few micro-batches for 1F1B",
        "mesh",
        "largest loss is the bubble",
        {"built_in_plan": f"return Plan({MESH}, zero_stage='zero1')"},
    ),
    Mistake(
        "a built-in schedule as one's own",
        "schedule",
        "cannot start before second 3",
        {
            "my_schedule": """
from minitrain.parallel.schedules import zero_bubble_h1
return zero_bubble_h1(ranks, micro_batches)
"""
        },
    ),
    Mistake(
        "the last W is forgotten",
        "schedule",
        "lacks W",
        edits={"my_schedule": ("3 * stages * micro_batches", "3 * stages * micro_batches - 1")},
    ),
    Mistake(
        "W passes under ZeRO-2",
        "beat",
        "cannot have W passes",
        edits={"own_plan": ("zero1", "zero2")},
    ),
    Mistake(
        "no limit on the activations",
        "beat",
        "too many activations",
        edits={"my_schedule": ("3 * ranks - 1", "10**6")},
    ),
    Mistake(
        "passes taken to be equally long",
        "target",
        "and may take",
        edits={"my_schedule": ('{"F": 26, "B": 29.6, "W": 18.8}', '{"F": 1, "B": 1, "W": 1}')},
    ),
    Mistake(
        "micro-batches only in whole groups",
        "corners",
        "the step's micro-batches are",
        edits={"my_schedule": ("homes = [", "micro_batches += -micro_batches % ranks\nhomes = [")},
    ),
]

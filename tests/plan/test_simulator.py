"""Timing a schedule, beside the papers' formulas and measurements."""

import random
from pathlib import Path

import pytest

from minitrain.cli.main import main
from minitrain.errors import UsageError
from minitrain.parallel.schedules import SCHEDULES, Instruction, most_held
from minitrain.plan.simulator import PassTimes, simulate
from minitrain.plan.timed_schedule import TimedSchedule

GPT = "plan --recipe gpt --layers 4 --vocabulary 8 --pp-size 2 --ranks 2 --batch-size 3 --micro-batch-size 1"


@pytest.mark.parametrize("micro_batches", [8, 12])
@pytest.mark.parametrize(
    ("name", "stages", "idle", "held"), [("1f1b", 1, 9, 4), ("interleaved", 2, 4.5, 5.5), ("zb-h1", 1, 3, 4)]
)
def test_idle_time_and_micro_batches_held_on_four_ranks(name, stages, idle, held, micro_batches):
    schedule = TimedSchedule(name, 4, stages)
    timeline = schedule.timeline(micro_batches, [PassTimes(*[1 / stages] * 3)] * 4 * stages)
    assert (timeline.idle_seconds, schedule.held(micro_batches)[0]) == (idle, held)


@pytest.mark.parametrize(
    ("ranks", "micro_batches", "times", "message", "idle"),
    [  # Qi et al. (arXiv 2401.10241), tables 9 and 5.
        (8, 24, (18.522, 18.086, 9.337), 0.601, 0.2431),
        (16, 64, (11.307, 11.254, 8.101), 0.379, 0.2082),
        (32, 256, (10.402, 10.248, 7.698), 0.460, 0.1352),
    ],
)
def test_the_idle_shares_of_the_zero_bubble_paper(ranks, micro_batches, times, message, idle):
    timeline = simulate(SCHEDULES["1f1b"](ranks, micro_batches, 1), [PassTimes(*times)] * ranks, message)
    assert round(timeline.idle_share, 4) == idle


def test_a_v_sends_no_message_where_it_turns():
    passes = [["F0", "F3", "B3", "B0"], ["F1", "F2", "B2", "B1"]]
    schedule = [[Instruction(kind, 0, int(stage)) for kind, stage in own] for own in passes]
    assert simulate(schedule, [PassTimes(1, 2, 3)] * 4, message=100).seconds == 4 * 6 + 4 * 100
    schedule[0].reverse()
    with pytest.raises(UsageError, match="cannot finish"):
        simulate(schedule, [PassTimes(1, 2, 3)] * 4)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_long_step_is_extended_from_short_ones(name):
    draw, stages = random.Random(0), 2 if name == "interleaved" else 1
    for ranks, micro_batches in ((2, 41), (3, 50), (4, 64)):
        schedule, lists = TimedSchedule(name, ranks, stages), SCHEDULES[name](ranks, micro_batches, stages)
        times = tuple(PassTimes(*(draw.uniform(1, 1.2) for _ in "FBW")) for _ in range(ranks * stages))
        simulated = simulate(lists, times).seconds
        assert schedule.seconds(micro_batches, times) == pytest.approx(simulated, rel=0.01)
        assert schedule.least_seconds(micro_batches, times) <= simulated + 1e-9
        assert schedule.held(micro_batches) == [most_held(own) for own in lists]


def drawn_passes(flags, capsys):
    assert main(f"{GPT} --timeline {flags}".split()) == 0
    lines = [line.split()[2] for line in capsys.readouterr().out.splitlines() if line.startswith("rank ")]
    return [line.replace("-", "").replace(".", "") for line in lines]


def test_the_timeline_shows_the_instructions_that_training_runs(capsys):
    assert drawn_passes("", capsys) == ["F0F1B0F2B1B2", "F0B0F1B1F2B2"]
    assert drawn_passes("--pipeline zb-h1", capsys)[1] == "F0B0F1B1W0F2B2W1W2"
    Path("own.txt").write_text("F0 F1 F2 B0 B1 B2\nF0 B0 F1 F2 B1 B2\n")
    assert drawn_passes("--pipeline own.txt", capsys) == ["F0F1F2B0B1B2", "F0B0F1F2B1B2"]


def test_the_timeline_as_a_picture():
    assert main(f"{GPT} --pipeline interleaved --timeline new/step.svg".split()) == 0
    assert "interleaved on 2 pipeline rank(s)" in Path("new/step.svg").read_text()

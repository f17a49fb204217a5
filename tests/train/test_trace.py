"""trace.json, against the rules of Chrome's trace event format and against the run's own counters."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from minitrain import Settings, Trainer, nn
from minitrain.comm.supervision.spawn import run_ranks
from minitrain.meter.meter import KINDS, MODEL_STATE
from minitrain.report.traced_step import typical_step

RANKS, UNITS = 2, ["fc1", "fc2", "fc3"]
PROGRAM = """
import sys
from minitrain.cli.train import main
flags = "--data fake --hidden 64,64 --bucket-size 0 --steps 6 --test-samples 10".split()
for name, extra in {"plain": ["--trace"], "overlap": ["--trace", "--overlap"], "off": []}.items():
    assert main("zero3", [*flags, *extra, "--out", f"{sys.argv[1]}/{name}"]) == 0
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    job = run_ranks(RANKS, ["-c", PROGRAM, folder], timeout=120)
    assert job.returncode == 0, job.stderr
    return folder


def read(path):
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)


def events(run, **wanted):
    return [e for e in read(Path(run, "trace.json"))["traceEvents"] if wanted.items() <= e.items()]


@pytest.mark.parametrize("name", ["plain", "overlap"])
def test_the_format(folder, name):
    """Complete events (X) that nest on each thread, counters (C) of numbers, and process names (M)."""
    run = folder / name
    assert read(run / "trace.json")["displayTimeUnit"] in ("ms", "ns")
    assert {event["ph"] for event in events(run)} == {"X", "C", "M"}
    names = [(e["name"], e["pid"], e["args"]) for e in events(run, ph="M")]
    assert names == [("process_name", rank, {"name": f"rank {rank}"}) for rank in range(RANKS)]
    for counter in events(run, ph="C"):
        assert counter["ts"] >= 0 and tuple(counter["args"]) == KINDS
        assert all(isinstance(size, int) and size >= 0 for size in counter["args"].values())

    threads = {(event["pid"], event["tid"]) for event in events(run, ph="X")}
    assert Counter(pid for pid, _ in threads) == dict.fromkeys(range(RANKS), 2 if name == "overlap" else 1)
    # Perfetto reads thread 0 as the process's id, and drops spans where two threads then fall together.
    assert len({tid for _, tid in threads} - set(range(RANKS))) == len(threads)
    for pid, tid in threads:
        open_until = []
        for span in sorted(events(run, ph="X", pid=pid, tid=tid), key=lambda e: (e["ts"], -e["dur"])):
            assert span["name"] and span["cat"] and span["ts"] >= 0 and span["dur"] >= 0
            end = round(span["ts"] + span["dur"], 1)
            open_until = [other for other in open_until if other > span["ts"]]
            assert all(end <= other for other in open_until)
            open_until.append(end)


def test_times_are_microseconds(folder):
    """Both figures come from the same run: three of its six steps cannot take longer than all six."""
    summary = read(folder / "plain/summary.json")
    traced = sum(step["dur"] for step in events(folder / "plain", cat="step", pid=0)) / 1e6
    all_steps = 6 * 60 / summary["samples_per_second"]
    assert all_steps / 999 < traced < all_steps


@pytest.mark.parametrize("rank", range(RANKS))
def test_a_step_shows_the_stage_and_its_bytes(folder, rank):
    run, summary = folder / "plain", read(folder / "plain/summary.json")
    steps = events(run, cat="step", pid=rank)
    assert [step["name"] for step in steps] == ["step 3", "step 4", "step 5"]
    expected = [pair for unit in UNITS for pair in [("collective", "all_gather"), ("forward", unit)]]
    for unit in reversed(UNITS):
        expected += [("collective", "all_gather"), ("backward", unit), ("collective", "reduce_scatter")]
    for step in steps:
        inside = [e for e in events(run, ph="X", pid=rank) if step["ts"] < e["ts"] < step["ts"] + step["dur"]]
        *passes, update = sorted(inside, key=lambda event: event["ts"])
        model, (loss, *audit, finite) = passes[: len(expected)], passes[len(expected) :]
        assert bool(audit) == (step["name"] == "step 4")  # On steps 1, 2, 4, 8, … the ranks compare notes.
        assert [(event["cat"], event["name"]) for event in model] == expected
        assert (loss["name"], finite["name"], update["cat"]) == ("all_gather", "all_gather", "update")
        assert sum(event["args"].get("bytes", 0) for event in model) == summary["bytes_sent_per_step"][rank]

    live = [event["args"] for event in events(run, ph="C", pid=rank)]
    assert {sum(sizes[kind] for kind in MODEL_STATE) for sizes in live} == {
        summary["model_state_bytes"][rank]
    }
    assert max(sizes["transient"] for sizes in live) == summary["memory_bytes"][rank]["transient"]
    # The three layers' inputs.
    assert max(sizes["activations"] for sizes in live) >= 30 * (784 + 64 + 64) * 4
    assert (live[-1]["transient"], live[-1]["activations"]) == (0, 0)


def test_overlap_moves_the_collectives_to_a_thread_of_their_own(folder):
    spans, main = events(folder / "overlap", ph="X", pid=1), events(folder / "overlap", cat="step", pid=1)[0]
    background = Counter(span["name"] for span in spans if span["tid"] != main["tid"])
    assert background == {"all_gather": 3 * 2 * len(UNITS), "reduce_scatter": 3 * len(UNITS)}
    charted = typical_step(events(folder / "overlap")).spans
    assert sum(span.in_background for span in charted) == RANKS * 3 * len(UNITS)


def test_tracing_changes_neither_the_weights_nor_the_figures(folder):
    traced, untraced = (read(folder / name / "summary.json") for name in ("plain", "off"))
    for key in ("weights_sha256", "memory_bytes", "bytes_sent_per_step", "other_bytes_per_step"):
        assert traced[key] == untraced[key]
    assert not (folder / "off/trace.json").exists()


def trainer(**settings):
    data = np.ones((8, 3), np.float32), np.arange(8) % 2
    return Trainer(nn.Sequential(nn.Linear(3, 2)), data, data, Settings(batch_size=4, **settings))


def test_nothing_is_recorded_when_it_is_off(monkeypatch):
    untraced = trainer(steps=4)
    monkeypatch.setattr(untraced.comm.meter, "_microseconds", lambda: pytest.fail("the clock was read"))
    assert untraced.fit("run")["steps"] == 4


def test_short_and_resumed_jobs_trace_the_steps_they_have():
    for steps, expected in [(0, []), (1, [1]), (5, [3, 4, 5]), (20, [8, 9, 10])]:
        trainer(steps=steps, trace=True).fit("run", resume=steps > 0)
        assert [event["name"] for event in events("run", cat="step")] == [f"step {n}" for n in expected]

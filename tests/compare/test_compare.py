import json
import math
import os
from pathlib import Path

import numpy as np
import pytest

from minitrain.cli.main import main
from minitrain.comm.supervision.spawn import run_ranks
from minitrain.runs.checkpoint_file import write_checkpoint


def folder(name, losses, weights="same", **config):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(config))
    Path(name, "summary.json").write_text(json.dumps({"steps": len(losses), "weights_sha256": weights}))
    lines = [json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in enumerate(losses, start=1)]
    Path(name, "metrics.jsonl").write_text("".join(lines))


def compare(capsys, *arguments):
    status = main(["compare", *arguments])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def test_real_runs_at_two_stages_and_rank_counts_are_identical(capsys):
    flags = ["--data", "fake", "--steps", 4, "--hidden", 8, "--exact", "--micro-batch-size", 20]
    for stage, ranks in (("ddp", 1), ("zero3", 2)):
        job = run_ranks(ranks, ["-m", f"minitrain.{stage}", *flags, "--out", stage], timeout=120)
        assert job.returncode == 0, job.stderr
    status, printed = compare(capsys, "ddp", "zero3", "--tolerance", "0")
    assert status == 0
    assert "identical to the bit, in loss over 4 steps and in the final weights" in printed
    table = [line.split() for line in printed.splitlines()]
    assert ["stage", "ddp", "zero3"] in table and ["ranks", "1", "2"] in table
    assert "seed" not in printed
    assert "none of 4 tensors differ at step 4" in printed


@pytest.mark.parametrize(
    ("losses", "flags", "status", "message"),
    [
        ([2.0, math.nextafter(1, 2), 0.5], [], 0, "within tolerance 1e-05 over 3 steps"),
        ([2.0, math.nextafter(1, 2), 0.5], ["--tolerance", "0"], 1, "they part at step 2"),
        ([2.0, 1.001, 0.7], [], 1, "they part at step 2: 1.0 and 1.001"),
        ([2.0, 1.001, 0.7], ["--tolerance", "0.01"], 1, "they part at step 3"),
        ([2.0, 1.0, None], ["--tolerance", "9"], 1, "they part at step 3: 0.5 and nan"),
        ([2.0, 1.0], [], 0, "identical to the bit in loss over the 2 steps in common (of 3 and 2)"),
        ([], [], 2, "no steps"),
        ([2.0], ["--tolerance", "nan"], 2, "--tolerance must be"),
        ([2.0], ["--plot", "a/metrics.jsonl"], 2, "--plot must be"),
    ],
)
def test_verdicts(losses, flags, status, message, capsys):
    folder("a", [2.0, 1.0, 0.5])
    folder("b", losses)
    found, printed = compare(capsys, "a", "b", *flags)
    assert found == status and message in printed


def test_equal_losses_do_not_hide_other_weights_or_a_dead_run(capsys):
    folder("a", [2.0])
    folder("b", [2.0], weights="other")
    status, printed = compare(capsys, "a", "b", "--tolerance", "0")
    assert status == 1 and "final weights differ" in printed and "identical" not in printed
    folder("dead", [None, None])
    assert compare(capsys, "dead", "dead")[0] == 1


def test_plot_of_three_with_awkward_names_and_values(capsys):
    folder("_a$x^$", [2.0, 1.0, 0.001])
    folder("b", [2.0, None, 0.001])
    Path("c.csv").write_text("step,loss\n2,1.5\n")
    assert compare(capsys, "_a$x^$", "b", "c.csv", "--plot", "new/plot.svg")[0] == 1
    drawing = Path("new/plot.svg").read_text()
    assert all(text in drawing for text in ("_a$x^$", "c.csv", "equal", "tolerance 1e-05"))


def test_a_name_that_is_not_utf8_is_printed_and_drawn(capsys):
    name = os.fsdecode(b"caf\xe9")
    try:
        folder(name, [2.0, 1.0])
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    status, printed = compare(capsys, name, name, "--plot", "plot.png")
    assert status == 0 and "caf? and caf?" in printed and Path("plot.png").stat().st_size


def test_the_tensors_that_differ_most_are_listed(capsys):
    def checkpoint(name, step, **tensors):
        folder(name, [2.0])
        named = [(f"weights/{key}", np.array(value)) for key, value in tensors.items()]
        write_checkpoint(Path(name, "checkpoint.h5"), named, 0, {"position": {"step": step}})

    checkpoint("a", 1, near=[1.0, 100], far=[1.0, 2], same=[1.0], wide=[1.0])
    checkpoint("b", 1, near=[2.0, 100], far=[1.5, 2], same=[1.0], wide=[1.0, 1])
    checkpoint("c", 2, near=[2.0, 100])
    printed = compare(capsys, "a", "b", "c")[1]
    assert "a and b: 2 of 3 tensors differ at step 1; 1 more" in printed
    rows = [line.split() for line in printed.splitlines() if line.startswith(("near", "far", "same"))]
    assert rows == [["far", "2.5e-01", "5.0e-01"], ["near", "1.0e-02", "1.0e+00"]]
    assert "a and c: their checkpoints are of steps 1 and 2" in printed
    Path("b/checkpoint.h5").write_text("cut short")
    status, printed = compare(capsys, "a", "b")
    assert status == 0 and "damaged" in printed

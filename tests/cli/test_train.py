"""The command-line contract."""

import contextlib
import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from minitrain.cli.train import main
from minitrain.comm.supervision.spawn import run_ranks
from tests.ranks import on_ranks

BAD_FLAGS = {
    "--frobnicate": "unrecognized arguments",
    "--recipe vgg": "invalid choice",
    "--batch-size 0": "--batch-size must be",
    "--lr nan": "--lr must be",
    "--steps -1": "--steps must be",
    "--hidden 3,x": "--hidden",
    "--hidden 0": "--hidden must be",
    "--hidden 9999999,9999999": "too large for memory",
    "--dropout 1": "--dropout must be",
    "--exact": "needs --micro-batch-size",
    "--exact --micro-batch-size 5 --collectives ring": "needs --collectives ordered",
    "--dp_size 3": "mpirun -n 3",
    "--batch-size 4 --per-rank-batch-size 2": "not both",
    "--recipe mlx-resnet --arch resnet21": "6n + 2",
    "--train-samples 5 --drop-last": "do not fill one batch",
    "--data nowhere": "nowhere",
    "--resume nowhere": "nowhere",
}


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def call(flags):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = main("zero2", flags.split())
    return status, stdout.getvalue(), stderr.getvalue()


def call_all(world):
    results = {flags: call(flags) for flags in BAD_FLAGS}
    results["left behind"] = list(Path().iterdir())
    world.barrier()
    tiny = "--train-samples 25 --test-samples 20 --per-rank-batch-size 5"
    results["no steps"] = call(f"{tiny} --steps 0")
    results["epochs"] = call(f"{tiny} --steps 7 --out a --target-accuracy 99.9"), lines_of("a/metrics.jsonl")
    results["evaluations"] = lines_of("a/evaluations.jsonl")
    results["occupied"] = call(f"{tiny} --out a")
    results["overwritten"] = (
        call(f"{tiny} --out a --overwrite --target-accuracy 0.01"),
        lines_of("a/metrics.jsonl"),
    )
    results["diverged"] = call("--optimizer sgd --lr 1e30 --out b"), lines_of("b/metrics.jsonl")
    return results


@pytest.fixture
def first():
    return on_ranks(2, call_all)[0]


@pytest.mark.parametrize("flags", BAD_FLAGS)
def test_a_bad_flag_gets_one_line_from_one_rank(flags, first):
    status, stdout, stderr = first[flags]
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert BAD_FLAGS[flags] in stderr
    assert on_ranks(2, call_all)[1][flags] == (2, "", "")
    assert first["left behind"] == []


def test_mpirun_passes_on_the_status_of_a_bad_flag():
    job = run_ranks(3, ["-m", "minitrain.ddp", "--epochs", "0"], timeout=120)
    assert (job.returncode, job.stderr.count("--epochs must be"), "Traceback" in job.stderr) == (2, 1, False)


def test_zero_steps_still_evaluates(first):
    status, stdout, _ = first["no steps"]
    assert status == 0 and "Test Acc: " in stdout and "Run folder: runs/" in stdout


def test_steps_go_on_into_more_epochs_and_a_missed_target_is_status_21(first):
    (status, _, _), metrics = first["epochs"]
    assert status == 21
    assert [(line["step"], line["epoch"]) for line in metrics] == list(
        enumerate([1, 1, 1, 2, 2, 2, 3], start=1)
    )
    assert [(line["step"], line["epoch"]) for line in first["evaluations"]] == [(3, 1), (6, 2), (7, 3)]


def test_a_used_folder_needs_overwrite(first):
    assert first["occupied"][0] == 2 and "--overwrite" in first["occupied"][2]
    assert (first["overwritten"][0][0], len(first["overwritten"][1])) == (0, 3)


def test_divergence_is_logged_as_null_and_stops_the_run(first):
    (status, _, stderr), metrics = first["diverged"]
    assert status == 1 and "not been finite" in stderr
    assert metrics[-1]["loss"] is None and metrics[-1]["skipped"]


def test_the_courses_command():
    flags = "--dp_size 4 --num_epoch 1 --num_train_samples 8000 --num_test_samples 1200 --batch_size 100"
    job = run_ranks(4, ["-m", "minitrain.zero3", *flags.split()], timeout=300)
    assert job.returncode == 0, job.stderr
    assert float(re.search(r"Test Acc: (0\.\d{4})", job.stdout)[1]) > 0.85
    assert "minitrain data fetch mnist" in job.stdout and "zero3 formula" in job.stdout
    summary = json.loads(Path(re.search("Run folder: (.*)", job.stdout)[1], "summary.json").read_text())
    counts = [summary[key] for key in ("steps", "parameters", "train_examples", "test_examples")]
    assert counts == [80, 203_530, 8000, 1200]
    for key in ("model_state_bytes", "bytes_sent_per_step", "other_bytes_per_step", "peak_rss_bytes"):
        assert len(summary[key]) == 4 and min(summary[key]) > 0


def test_predictions_are_in_input_order_and_names_stay_text():
    for split, count in (("train", 10), ("test", 60)):
        for name, level in (("=dark", 0), ("light", 200)):
            Path("pictures", split, name).mkdir(parents=True)
            for number in range(count):
                pixels = np.full((4, 4), level + number // 2, np.uint8)
                Image.fromarray(pixels).save(f"pictures/{split}/{name}/{number:02}.png")
    train = [sys.executable, "-m", "minitrain.ddp", "--data", "pictures", "--epochs", "20", "--out", "run"]
    subprocess.run(train, check=True, capture_output=True)
    job = run_ranks(2, ["-m", "minitrain", "predict", "run", "--data", "pictures"], timeout=120)
    rows = list(csv.DictReader(io.StringIO(job.stdout)))
    assert [row["index"] for row in rows] == [str(index) for index in range(120)]
    assert (
        [row["prediction"] for row in rows]
        == [row["label"] for row in rows]
        == ["'=dark"] * 60 + ["light"] * 60
    )

    wrong = run_ranks(1, ["-m", "minitrain", "predict", "run", "--data", "fake"], timeout=120)
    assert wrong.returncode == 2 and "[4, 4, 1]" in wrong.stderr
    folder = run_ranks(1, ["-m", "minitrain", "predict", "run", "--out", ".", "--overwrite"], timeout=120)
    assert folder.returncode == 2 and "is not a file" in folder.stderr


def test_the_default_run_loads_no_library_that_it_does_not_use():
    program = (
        "import sys; from minitrain.cli.train import main; "
        "main('zero3', ['--data', 'mnist-sample', '--steps', '1']); print(*sys.modules, file=sys.stderr)"
    )
    job = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    loaded = set(job.stderr.split())
    assert "mpi4py" in loaded
    assert not loaded & {"ml_dtypes", "jinja2", "tokenizers", "matplotlib", "pooch", "pytest"}

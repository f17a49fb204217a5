"""A run never lies about how it ended, and one that cannot start destroys nothing."""

import os
import re
import resource
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from minitrain import Callback, Settings, Trainer, nn
from minitrain.cli.main import main as command
from minitrain.cli.train import main
from minitrain.errors import RunError, UsageError, UsageWarning
from minitrain.runs.checkpoint_file import CheckpointReader, write_checkpoint
from minitrain.runs.folder import read_json
from minitrain.train import memory_check
from tests.fixtures import tiny
from tests.jobs import PATIENCE, contents, run_job

SMALL = "--data fake --hidden 8 --train-samples 180 --test-samples 20"


def train(flags):
    return main("ddp", f"{SMALL} {flags}".split())


def limited(flags, kind, limit):
    return subprocess.run(
        [sys.executable, "-m", "minitrain.ddp", *flags.split()],
        preexec_fn=lambda: resource.setrlimit(kind, (limit, limit)),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


class After(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, trainer, record):
        if record["step"] == self.step:
            self.action()


def test_tensorboard_on_a_full_disk_ends_the_run():
    """The event file is the only one that meets the full disk, as its writer's thread once did."""
    trainer = tiny.trainer(tensorboard=True, epochs=100)

    def fill():
        (events,) = Path("run/tensorboard").resolve().iterdir()
        (descriptor,) = [int(fd.name) for fd in Path("/proc/self/fd").iterdir() if fd.resolve() == events]
        with open("/dev/full", "wb") as full:
            os.dup2(full.fileno(), descriptor)

    if sys.platform != "linux":
        pytest.skip("needs /dev/full")
    trainer.callbacks.append(After(1, fill))
    with pytest.raises(RunError, match="could not write run/tensorboard: No space left"):
        trainer.fit("run")
    assert not Path("run/summary.json").exists()


@pytest.mark.parametrize("flags", [["--out", "", "--overwrite"], ["--resume", ""], ["--out", " "]])
def test_an_empty_name_is_not_the_current_folder(flags, capsys):
    Path("config.json").write_text("mine")
    assert main("ddp", [*SMALL.split(), *flags]) == 2
    assert command(["tour", "--out", "", "--overwrite"]) == 2
    assert capsys.readouterr().err.count("name is empty") == 2
    with pytest.raises(UsageError, match="name is empty"):
        tiny.trainer().fit("", overwrite=True)
    assert contents(".") == {"config.json": b"mine"}


@pytest.mark.parametrize("step", [1, 12], ids=["before a checkpoint", "before the summary"])
@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: os.rename(path, "moved")])
def test_a_job_whose_folder_is_replaced_fails_and_leaves_the_new_one_alone(step, remove):
    second = {}

    def replace():
        remove("run")
        tiny.trainer(width=3, steps=6).fit("run")
        second.update(contents("run"))

    first = tiny.trainer()
    first.callbacks.append(After(step, replace))
    with pytest.raises(RunError, match="run was deleted, moved or replaced"):
        first.fit("run")
    assert contents("run") == second


def test_a_job_whose_folder_is_emptied_fails():
    trainer = tiny.trainer()
    trainer.callbacks.append(After(1, lambda: [path.unlink() for path in Path("run").iterdir()]))
    with pytest.raises(RunError, match=r"metrics\.jsonl was deleted"):
        trainer.fit("run")


def test_skipped_steps_are_shown(capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UsageWarning)
        summary = tiny.trainer(log_every=12).fit("run")
    out, skipped = capsys.readouterr().out, summary["skipped_steps"]
    assert 0 < skipped < 12
    assert f"Skipped: {skipped}\n" in out and f"{skipped} of 12 steps were skipped" in out


def hand_on(run):
    """The warnings of `predict`, and of `export`."""
    said = []
    for words in (
        ["predict", run, "--data", "fake"],
        ["export", run, "--to", "w.safetensors", "--overwrite"],
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert command(words) == 0
        said.append("".join(str(w.message) for w in caught if w.category is UsageWarning))
    return said


def test_a_run_in_which_no_step_updated_fails_and_is_warned_of_wherever_it_is_used():
    with pytest.warns(UsageWarning, match="no step has updated the weights yet: all 2 were skipped"):
        assert train("--precision fp16 --loss-scale 1e30 --steps 2 --out run") == 0
    assert main("ddp", ["--resume", "run", "--steps", "5"]) == 1
    assert all("all 5 steps of run were skipped" in said for said in hand_on("run"))


def test_weights_that_are_not_finite_fail_a_run_and_are_warned_of_in_an_older_one(capsys):
    assert train("--lr 1e39 --steps 2 --out lost") == 1
    assert "not finite" in capsys.readouterr().err and not Path("lost/summary.json").exists()

    assert train("--steps 2 --out run") == 0
    assert hand_on("run") == ["", ""]
    reader = CheckpointReader(Path("run/checkpoint.h5"))
    tensors = {name: reader.read(name) for name in reader.names()}
    reader.close()
    last = max(name for name in tensors if name.startswith("weights/"))
    tensors[last].flat[0] = np.nan
    write_checkpoint(Path("run/checkpoint.h5"), tensors.items(), 0, reader.state)
    with pytest.warns(UsageWarning, match=f"{last} in run is not finite"):
        assert command(["export", "run", "--to", "w.safetensors", "--overwrite"]) == 0
    with pytest.warns(UsageWarning, match=f"{last} in run is not finite"):
        assert command(["predict", "run", "--out", "found.csv"]) == 2
    assert "outputs that are not finite" in capsys.readouterr().err and not Path("found.csv").exists()


@pytest.mark.parametrize("schedule", ["cosine", "one-cycle", "piecewise"])
def test_steps_past_the_schedule_are_warned_of(schedule):
    with pytest.warns(UsageWarning, match="ends at step 3, so the 4 steps after it .* --train-steps 7"):
        assert train(f"--schedule {schedule} --steps 7") == 0
    with warnings.catch_warnings():
        warnings.simplefilter("error", UsageWarning)
        assert train(f"--schedule {schedule} --train-steps 7") == train("--steps 7") == 0


def test_an_overflow_on_the_second_thread_is_as_quiet_as_on_the_first():
    flags = f"-m minitrain.zero2 {SMALL} --overlap --precision fp16 --loss-scale 1048576 --steps 12 --out run"
    job = run_job(2, flags.split())
    assert job.returncode == 0 and "Warning" not in job.stderr, job.stderr
    assert read_json(Path("run/summary.json"))["skipped_steps"]


def test_fit_outlives_its_reader():
    program = "from tests.fixtures import tiny; tiny.trainer(log_every=1).fit('run')"
    gone, pipe = os.pipe()
    os.close(gone)
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, "-c", program], stdout=pipe, stderr=subprocess.PIPE, env=env)
    os.close(pipe)
    assert (done.returncode, done.stderr) == (0, b"")
    assert read_json(Path("run/summary.json"))["steps"] == 12


def test_a_tour_on_too_many_ranks_starts_nothing(capsys, monkeypatch):
    monkeypatch.setattr("minitrain.cli.tour.run_ranks", None)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert command(["tour", "--ranks", "1024"]) == 2
    assert "minitrain plan" in capsys.readouterr().err and not Path("runs").exists()


@pytest.mark.parametrize("flag", ["micro_batch_size", "eval_batch_size"])
def test_a_batch_that_cannot_fit_is_refused_first_with_a_size_that_does(flag, monkeypatch):
    def trainer(size):
        data = np.zeros((4096, 10), np.float32), np.zeros(4096, int)
        model = nn.Sequential(nn.Linear(10, 1000), nn.ReLU(), nn.Linear(1000, 2))
        sizes = {"micro_batch_size": 8, "eval_batch_size": 8, flag: size}
        return Trainer(model, data, data, Settings(batch_size=4096, **sizes))

    tiny.trainer(steps=6).fit("run")
    before = contents("run")
    monkeypatch.setattr(memory_check, "available_memory", lambda *_: 20_000_000)
    with pytest.raises(UsageError, match="too large for memory: 4,096 examples") as refusal:
        trainer(4096).fit("run", overwrite=True)
    assert contents("run") == before
    advised = int(re.search(rf"--{flag.replace('_', '-')} (\d+)", str(refusal.value))[1])
    assert advised >= 128 and trainer(advised).fit("run", overwrite=True)["steps"] == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_the_advice_holds_under_a_real_ulimit():
    flags = (
        "--recipe mlx-resnet --data fake --batch-size 1000 --steps 1 --test-samples 8 --out run --overwrite"
    )
    tiny.trainer(steps=6).fit("run")
    before = contents("run")
    refused = limited(flags, resource.RLIMIT_AS, 10**9)
    assert refused.returncode == 2 and refused.stderr.count("\n") == 1, refused.stderr
    assert contents("run") == before
    advice = re.search(r"--micro-batch-size \d+", refused.stderr)[0]
    done = limited(f"{flags} {advice}", resource.RLIMIT_AS, 10**9)
    assert done.returncode == 0, done.stderr


class Greedy(nn.Layer):
    def forward(self, x, context):
        return np.empty(2**60, np.uint8), None


def test_running_out_of_memory_is_one_message_and_the_old_run_stays(capsys, monkeypatch):
    tiny.trainer(steps=6).fit("run")
    before = contents("run")
    trainer = Trainer(nn.Sequential(nn.Linear(5, 3), Greedy()), tiny.examples())
    with pytest.raises(MemoryError, match=r"out of memory .* --micro-batch-size"):
        trainer.fit("run", overwrite=True)
    monkeypatch.setattr(nn.ReLU, "backward", lambda *_: np.empty(2**60, np.uint8))
    assert train("--out run --overwrite") == 1
    error = capsys.readouterr().err
    assert error.startswith("minitrain: error: out of memory") and error.count("\n") == 1
    assert contents("run") == before

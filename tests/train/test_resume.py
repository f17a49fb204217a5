"""A resumed run is the unbroken run, and a refused one changes nothing."""

import json
import shlex
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from minitrain.cli.train import main
from minitrain.errors import UsageError
from minitrain.runs.folder import read_json
from minitrain.runs.folder_writer import RunFolder
from tests.fixtures import tiny
from tests.jobs import Job, contents, outcome, run_job, steps_logged
from tests.ranks import on_ranks

STAGES = ["ddp", "zero1", "zero2", "zero3"]
PRECISIONS = {"fp16": {}, "bf16": {"loss_scale": None}, "fp64": {"optimizer": "sgd", "momentum": 0.9}}
CASES = [("fp16", "zero3"), ("fp16", "zero1"), ("bf16", "zero2"), ("fp64", "ddp")]


def fit_all(world, root, steps):
    """Steps 4 and 8 end epochs, so stopping there adds no evaluation."""
    for precision, first in CASES:
        stage = STAGES[(STAGES.index(first) + world.size) % 4]
        spread = {"stage": stage, "bucket_size": 10**world.size, "overlap": world.size == 3}
        trainer = tiny.trainer(precision=precision, steps=steps, **PRECISIONS[precision], **spread)
        folder = Path(root, f"{precision}-{first}")
        trainer.fit(folder, resume=steps != 4)


@pytest.fixture(scope="module")
def moved_runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("moved")
    for ranks, steps in ((4, 4), (3, 8), (2, None)):
        on_ranks(ranks, fit_all, root, steps)
    return root


@pytest.mark.parametrize(("precision", "first"), CASES)
def test_a_run_that_moves_between_stages_and_rank_counts_is_the_unbroken_run(moved_runs, precision, first):
    tiny.trainer(precision=precision, **PRECISIONS[precision]).fit("unbroken")
    moved = moved_runs / f"{precision}-{first}"
    assert outcome(moved) == outcome("unbroken")
    assert states(moved) == states("unbroken")


def states(folder):
    """With the checksum of every tensor, so the optimiser's state and the EMA are compared too."""
    with h5py.File(Path(folder, "checkpoint.h5")) as file:
        return json.loads(file["state"][()].tobytes())


@pytest.fixture
def run():
    tiny.trainer(steps=5).fit("run")
    return Path("run")


def append(path, data):
    path.write_bytes(path.read_bytes() + data)


def test_what_a_kill_leaves_after_the_checkpoint_is_forgotten(run):
    tiny.trainer().fit("unbroken")
    append(run / "metrics.jsonl", b'{"step": 6, "loss": 9}\n\0\0\0\n{"step": 8, "loss": 9}\n{"step": 9, "lo')
    append(run / "evaluations.jsonl", b'{"step": 8, "loss": 9, "accuracy": 1}\n')
    (run / "checkpoint.h5.partial").write_bytes(b"half")
    summary = tiny.trainer().fit(run, resume=True)
    assert outcome(run)["metrics"] == outcome("unbroken")["metrics"]
    assert outcome(run)["hash"] == outcome("unbroken")["hash"]
    assert summary["best_test_accuracy"] < 1
    assert contents(run).keys() == contents("unbroken").keys()


@pytest.mark.parametrize("step", [8, 12])
def test_an_evaluation_that_a_kill_prevented_is_made_up_for(step):
    tiny.trainer().fit("unbroken")
    tiny.trainer(steps=step).fit("run")
    Path("run/summary.json").unlink()
    evaluations = Path("run/evaluations.jsonl")
    evaluations.write_text("".join(evaluations.read_text().splitlines(True)[:-1]))
    tiny.trainer().fit("run", resume=True)
    assert outcome("run") == outcome("unbroken")


def test_a_run_killed_before_its_first_checkpoint_starts_again():
    tiny.trainer().fit("unbroken")
    tiny.trainer(steps=3).fit("run")
    for name in ("checkpoint.h5", "summary.json", "evaluations.jsonl"):
        Path("run", name).unlink()
    tiny.trainer().fit("run", resume=True)
    assert outcome("run") == outcome("unbroken")


def test_resuming_a_finished_run_reports_it_and_changes_nothing(run, capsys):
    before = contents(run)
    capsys.readouterr()
    assert tiny.trainer(steps=5, stage="ddp").fit(run, resume=True) == read_json(run / "summary.json")
    assert contents(run) == before
    printed = capsys.readouterr().out
    assert "Test Acc: " in printed
    assert "Run folder: run" in printed


def newer_checkpoint(run):
    with h5py.File(run / "checkpoint.h5", "r+") as file:
        file.attrs["format_version"] = 2


def changed_tensor(run):
    with h5py.File(run / "checkpoint.h5", "r+") as file:
        file["optimizer/v/fc2.bias"][0] = 1


def checkpoint_of(**changes):
    def swap(run):
        tiny.trainer(steps=5, **changes).fit("other")
        shutil.copy("other/checkpoint.h5", run)

    return swap


def write(name, text):
    return lambda run: (run / name).write_text(text)


def edit(name, old, new):
    return lambda run: (run / name).write_text((run / name).read_text().replace(old, new))


def nothing(run):
    pass


REFUSALS = {
    "newer checkpoint": (newer_checkpoint, {}, "newer minitrain"),
    "newer folder": (
        edit("config.json", '"format_version": 1', '"format_version": 2'),
        {},
        "newer minitrain",
    ),
    "changed tensor": (changed_tensor, {}, "checksum of optimizer/v/fc2.bias"),
    "not HDF5": (write("checkpoint.h5", "<html>"), {}, "checkpoint.h5 is damaged"),
    "other HDF5": (lambda run: h5py.File(run / "checkpoint.h5", "w").close(), {}, "no minitrain checkpoint"),
    "lost checkpoint": (lambda run: (run / "checkpoint.h5").unlink(), {}, "there is no checkpoint"),
    "another model's": (checkpoint_of(width=8), {}, "another model"),
    "another optimiser's": (checkpoint_of(optimizer="sgd"), {}, "another model or optimiser"),
    "another seed's": (checkpoint_of(seed=1), {}, "--seed is 1"),
    "other data's": (checkpoint_of(shift=1), {}, "on other data"),
    "damaged config": (write("config.json", "{"), {}, "config.json is damaged"),
    "lost steps": (write("metrics.jsonl", '{"step": 1}\n'), {}, "does not hold steps 1 to 5"),
    "damaged log": (edit("metrics.jsonl", '{"step": 2', "?"), {}, "damaged at line 2"),
    "damaged recording": (write("fingerprints.jsonl", '?\n{"step": 2}\n'), {}, "damaged at line 1"),
    "changed model": (nothing, {"width": 8}, "another model"),
    "changed data": (nothing, {"shift": 1}, "the data has changed"),
    "changed rate": (nothing, {"lr": 0.1}, "--lr is 0.05"),
    "too few steps": (nothing, {"steps": 4}, "past its end"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_says_why_and_changes_nothing(run, name):
    spoil, changes, cause = REFUSALS[name]
    spoil(run)
    before = contents(run)
    with pytest.raises(UsageError, match=cause):
        tiny.trainer(**changes).fit(run, resume=True)
    assert contents(run) == before
    RunFolder(run).close()  # The lock has been given back.


def test_a_trainer_fits_once(run):
    trainer = tiny.trainer()
    with pytest.raises(UsageError, match="not empty"):
        trainer.fit(run)
    trainer.fit(run, resume=True)
    before = contents(run)
    with pytest.raises(UsageError, match="trained already"):
        trainer.fit(run, overwrite=True)
    assert contents(run) == before


def test_a_missing_folder_is_not_made():
    with pytest.raises(UsageError, match="is that a run folder"):
        tiny.trainer().fit("nowhere", resume=True)
    assert not Path("nowhere").exists()


def test_numpy_numbers_are_good_settings():
    tiny.trainer(steps=2, lr=np.float32(0.1)).fit("run")
    assert tiny.trainer(steps=3, lr=np.float32(0.1)).fit("run", resume=True)["steps"] == 3


FLAGS = "--hidden 4 --batch-size 10 --epochs 2"


def train(flags):
    return main("zero3", flags.split())


@pytest.fixture
def own_data():
    rng = np.random.default_rng(0)
    arrays = {f"x_{split}": rng.integers(256, size=(30, 8, 8), dtype=np.uint8) for split in ("train", "test")}
    np.savez("here.npz", **arrays, y_train=np.arange(30) % 3, y_test=np.arange(30) % 3)
    np.savez("changed.npz", **arrays, y_train=np.arange(1, 31) % 3, y_test=np.arange(30) % 3)
    assert train(f"{FLAGS} --data here.npz --out run --steps 3") == 0


def test_data_may_move_and_steps_are_not_inherited(own_data):
    assert train(f"{FLAGS} --data here.npz --out unbroken") == 0
    Path("here.npz").rename("there.npz")
    assert train("--resume run") == 2
    assert train("--resume run --data there.npz --steps 3") == 0
    assert train("--resume run --data there.npz") == 0
    assert outcome("run") == outcome("unbroken")
    assert train("--resume run --epochs 3") == 0
    assert steps_logged("run") == 9


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--resume run --data changed.npz", "the data has changed"),
        ("--resume run --batch-size 5", "--batch-size is 10"),
        ("--resume run --recipe flax-cnn", "--recipe is mlp"),
        ("--resume run --overwrite", "neither --out nor --overwrite"),
        ("--out run --data here.npz", "not empty"),
        ("--out run --overwrite --data missing.npz", "missing.npz"),
        ("--out run --overwrite --data here.npz --lr -1", "--lr"),
        ("--out run --overwrite --data here.npz --drop-last", "do not fill one batch"),
        ("--out run --overwrite --data here.npz --hidden 9999999,9999999", "too large for memory"),
    ],
)
def test_a_refused_command_leaves_the_run_as_it_was(own_data, capsys, flags, cause):
    before = contents("run")
    assert train(flags) == 2
    assert cause in capsys.readouterr().err
    assert contents("run") == before


def test_overwriting_keeps_what_is_not_the_runs(own_data):
    Path("run/notes.txt").write_text("mine")
    assert train(f"{FLAGS} --data here.npz --out run --overwrite --steps 1") == 0
    assert (steps_logged("run"), Path("run/notes.txt").read_text()) == (1, "mine")


def test_a_second_job_on_the_folder_is_refused(capsys):
    flags = shlex.split("-m minitrain.ddp --data fake --hidden 4 --epochs 9999 --out run")
    with Job(2, flags) as first:
        first.wait_until(lambda: steps_logged("run"))
        first.rank(0).suspend()  # So that the folder holds still.
        first.wait_until(lambda: first.rank(0).status() == "stopped")
        before = contents("run")
        for second in ("--resume run", "--data fake --out run --overwrite"):
            assert train(second) == 2
            assert "another job is using run" in capsys.readouterr().err
        assert contents("run") == before


@pytest.mark.slow
def test_a_damaged_checkpoint_is_refused_once_under_mpirun(own_data):
    Path("run/checkpoint.h5").write_bytes(Path("run/checkpoint.h5").read_bytes()[:-1])
    before = contents("run")
    job = run_job(3, shlex.split("-m minitrain.zero1 --resume run"))
    assert job.returncode == 2
    assert job.stderr.count("checkpoint.h5 is damaged") == 1
    assert "Traceback" not in job.stderr
    assert contents("run") == before

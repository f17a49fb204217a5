"""checkpoint.h5: its documented format, damage to it, and disks that fill up."""

import hashlib
import json
import os
import random
import shlex
import shutil
import subprocess
import zlib
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest

from minitrain import Trainer
from minitrain.errors import UsageError
from minitrain.runs.checkpoint_file import CheckpointReader
from minitrain.runs.folder import read_json, read_records
from minitrain.runs.stored_weights import CheckpointWeights
from tests.fixtures import tiny
from tests.jobs import contents, outcome, run_job, run_program

FIXTURE = tiny.RUN_V1 / "checkpoint.h5"


def read_all(path):
    with closing(CheckpointReader(Path(path))) as reader:
        tensors = {name: reader.read(name) for name in reader.names()}
        return reader.state, {name: (t.shape, t.dtype, t.tobytes()) for name, t in tensors.items()}


@pytest.mark.parametrize("source", ["version 1", "today's"])
def test_h5py_alone_reads_the_documented_format(source):
    folder = tiny.RUN_V1 if source == "version 1" else Path("run")
    if source == "today's":
        tiny.trainer(steps=5).fit(folder)
    with h5py.File(folder / "checkpoint.h5", "r") as file:
        text = file["state"][()].tobytes()
        state = json.loads(text)
        assert dict(file.attrs) == {"format_version": 1, "state_checksum": zlib.crc32(text)}
        assert set(file) == {"weights", "buffers", "optimizer", "ema", "state"}
        assert set(state) - {"optimizer", "data_sample", "layer_settings", "frozen_parameters"} == {
            "position",
            "loss_scale",
            "settings",
            "data_fingerprint",
            "checksums",
        }
        assert state["position"]["step"] == 5
        assert (
            set(file["optimizer/m"]) == set(file["optimizer/v"]) == set(file["ema"]) == set(file["weights"])
        )
        assert (file["weights/fc1.bias"].shape, file["weights/fc1.bias"].dtype) == ((7,), np.float32)
        for name, checksum in state["checksums"].items():
            assert zlib.crc32(file[name][()].tobytes()) == checksum
        model = {**file["weights"], **file["buffers"]}
        digest = hashlib.sha256(b"".join(model[name][()].tobytes() for name in sorted(model)))
    assert digest.hexdigest() == read_json(folder / "summary.json")["weights_sha256"]


@pytest.mark.parametrize("stage", ["ddp", "zero3"])
def test_version_1_loads_without_losing_a_bit(stage):
    trainer = tiny.trainer(stage=stage)
    trainer.load(FIXTURE)
    trainer.save("again.h5")
    (state, tensors), (old_state, old_tensors) = read_all("again.h5"), read_all(FIXTURE)
    assert tensors == old_tensors
    state["settings"] = {name: state["settings"][name] for name in old_state["settings"]}
    assert {name: state[name] for name in old_state} == old_state


def test_version_1_goes_on_as_it_did_when_it_was_made():
    shutil.copytree(tiny.RUN_V1, "run")
    tiny.trainer(steps=8).fit("run", resume=True)
    records = read_records(Path("run/metrics.jsonl"))
    assert records[:5] == read_records(tiny.RUN_V1 / "metrics.jsonl")
    # Another BLAS may round differently, which float16 magnifies.
    assert [record["loss"] for record in records[5:]] == pytest.approx([1.0283, 1.1278, 0.9444], abs=3e-3)
    assert [record["loss_scale"] for record in records[5:]] == [2**16] * 3


@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_flipped_bit_is_refused_unless_nothing_reads_it(count):
    whole, expected, rng = FIXTURE.read_bytes(), read_all(FIXTURE), random.Random(count)
    refused = 0
    for position in rng.sample(range(len(whole)), count):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.randrange(8)
        Path("damaged.h5").write_bytes(damaged)
        try:
            assert read_all("damaged.h5") == expected, position
        except UsageError as error:
            assert "damaged.h5 is damaged" in str(error)
            refused += 1
    assert refused > count / 2


@pytest.mark.parametrize("kept", [0, 7, 100, 5000, -1])
def test_a_file_that_is_cut_short_is_refused(kept):
    Path("short.h5").write_bytes(FIXTURE.read_bytes()[:kept])
    with pytest.raises(UsageError, match="is damaged"):
        read_all("short.h5")


def test_a_checkpoint_is_written_at_each_epochs_end_every_so_many_steps_and_at_the_end(monkeypatch):
    saved, save = [], Trainer.save

    def noting_save(trainer, path):
        save(trainer, path)
        saved.append(read_all(path)[0]["position"]["step"])

    monkeypatch.setattr(Trainer, "save", noting_save)
    tiny.trainer(steps=11, checkpoint_every=3).fit("run")
    assert saved == [3, 4, 6, 8, 9, 11]


def test_a_write_that_fails_at_any_byte_leaves_the_previous_checkpoint():
    """A limit on the size of files makes the kernel fail real writes, as a full disk does."""
    program = """import pathlib, resource
from minitrain.errors import RunError
from minitrain.runs.stored_weights import CheckpointWeights
from tests.fixtures import tiny
trainer, path = tiny.trainer(), pathlib.Path("checkpoint.h5")
trainer.save(path)
before, unlimited = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
trainer.step(), trainer.step()
for limit in [*range(0, len(before) - 100, 500), len(before) - 100]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))
    try:
        trainer.save(path)
    except RunError as error:
        assert "could not write checkpoint.h5: File too large" in str(error)
    else:
        raise AssertionError(limit)
    assert path.read_bytes() == before and not pathlib.Path("checkpoint.h5.partial").exists()
    trainer.comm.barrier()
resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
trainer.save(path)
assert path.read_bytes() != before
"""
    job = run_program(2, program)
    assert (job.returncode, job.stderr) == (0, "")


@pytest.fixture
def small_disk():
    Path("disk").mkdir()
    mount = "mount -t tmpfs -o size=1m tmpfs disk"
    if subprocess.run(mount, shell=True, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    yield Path("disk")
    subprocess.run(["umount", "--lazy", "disk"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("free", "victim"), [(40_000, "checkpoint.h5"), (4096, "metrics.jsonl")])
def test_a_full_disk_gives_one_message_and_the_run_goes_on_once_there_is_room(small_disk, free, victim):
    def train(*flags):
        return run_job(2, ["-m", "minitrain.zero3", *flags])

    flags = shlex.split("--data fake --hidden 8 --test-samples 50 --exact --micro-batch-size 30")
    assert train(*flags, "--out", "unbroken").returncode == 0
    assert train(*flags, "--out", "disk/run", "--steps", 20).returncode == 0
    before = contents("disk/run")["checkpoint.h5"]
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - free))

    job = train("--resume", "disk/run")
    assert job.returncode == 1
    assert job.stderr.count("minitrain: error:") == 1
    assert f"could not write disk/run/{victim}: No space left on device" in job.stderr
    assert "Traceback" not in job.stderr
    assert contents("disk/run")["checkpoint.h5"] == before
    assert not [name for name in os.listdir("disk/run") if name.endswith(".partial")]

    (small_disk / "filler").unlink()
    assert train("--resume", "disk/run").returncode == 0
    for name in ("hash", "metrics"):
        assert outcome("disk/run")[name] == outcome("unbroken")[name]


def test_weights_are_of_one_step_though_the_run_goes_on():
    trainer = tiny.trainer(precision="fp32", loss_scale=0)
    trainer.save("live.h5")
    first, stored = trainer.weights(), CheckpointWeights(Path("live.h5"))
    trainer.step()
    trainer.save("live.h5")
    np.testing.assert_equal(dict(stored), first)
    assert (stored.step, CheckpointWeights(Path("live.h5")).step) == (0, 1)


@pytest.mark.parametrize("source", ["run", "run/checkpoint.h5"])
def test_a_run_does_not_overwrite_the_one_that_it_starts_from(source):
    tiny.trainer(steps=2).fit("run")
    before = contents("run")
    with pytest.raises(UsageError, match="give another --out"):
        tiny.trainer(init_from=source).fit("run", overwrite=True)
    assert contents("run") == before

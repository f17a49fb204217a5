"""The promises to users of release 0.1.0: their programs run, and what they stored still opens."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from minitrain.cli.main import main as command
from minitrain.cli.train import main as train
from minitrain.comm.supervision.spawn import run_ranks
from minitrain.runs.folder import read_records
from minitrain.runs.stored_weights import CheckpointWeights
from tests.fixtures.released_runs import (
    COMMAND,
    FOLDERS,
    MESH_COMMAND,
    engine_with_a_frozen_trunk,
    with_own_optimizer,
)
from tests.ranks import ROOT

RELEASE = "289e9b5"
PROGRAMS = [("released_library.py", 2, "every name works"), ("released_commands.py", 1, "every flag works")]


def run(ranks, arguments, source=ROOT):
    job = run_ranks(ranks, arguments, env={"PYTHONPATH": str(source)}, timeout=600)
    assert job.returncode == 0, job.stderr[-4000:]
    return job.stdout


def losses(folder):
    return [record["loss"] for record in read_records(Path(folder, "metrics.jsonl"))]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder that holds the release's package."""
    folder = tmp_path_factory.mktemp("release")
    find = ["git", "-C", ROOT, "cat-file", "-e", RELEASE]
    if not shutil.which("git") or subprocess.run(find, capture_output=True).returncode:
        pytest.skip(f"needs git and a history that holds {RELEASE}")
    subprocess.run(["git", "-C", ROOT, "archive", "-o", folder / "release.tar", RELEASE], check=True)
    subprocess.run(["tar", "-xf", "release.tar"], cwd=folder, check=True)
    where = subprocess.check_output(
        [sys.executable, "-c", "import minitrain; print(minitrain.__file__)"],
        env=os.environ | {"PYTHONPATH": str(folder)},
        cwd=tmp_path_factory.mktemp("elsewhere"),
        text=True,
    )
    assert where.startswith(str(folder)), "today's code would be compared with itself"
    return folder


@pytest.mark.parametrize(("program", "ranks", "last_line"), PROGRAMS)
def test_a_program_written_against_the_release_runs(program, ranks, last_line):
    assert run(ranks, [FOLDERS / program]).splitlines()[-1] == last_line


@pytest.mark.slow
@pytest.mark.parametrize(("program", "ranks", "last_line"), PROGRAMS)
def test_that_program_runs_on_the_release_too(program, ranks, last_line, release):
    assert run(ranks, [FOLDERS / program], release).splitlines()[-1] == last_line


def test_a_folder_of_the_released_command_line_resumes():
    shutil.copytree(FOLDERS / "run-v1-command", "run")
    run(2, ["-m", "minitrain.zero1", "--resume", "run", "--steps", 8])
    run(1, ["-m", "minitrain.zero3", *COMMAND.split(), "--out", "unbroken"])
    assert len(losses("run")) == 8 and losses("run")[:3] == losses(FOLDERS / "run-v1-command")
    # The first steps were taken on another machine, whose BLAS may round differently.
    assert losses("run") == pytest.approx(losses("unbroken"), rel=1e-4)


def test_a_released_folder_whose_optimizer_was_an_object_resumes():
    shutil.copytree(FOLDERS / "run-v1-own-optimizer", "run")
    assert json.loads(Path("run/config.json").read_text())["optimizer"] == "adam"
    with_own_optimizer(steps=5).fit("run", resume=True)
    with_own_optimizer(steps=8).fit("run", resume=True)  # Now from a checkpoint of today's.
    with_own_optimizer(steps=8).fit("unbroken")
    assert len(losses("run")) == 8 and losses("run")[:3] == losses(FOLDERS / "run-v1-own-optimizer")
    assert losses("run") == pytest.approx(losses("unbroken"), rel=1e-4)


def test_a_released_gpt_from_a_mesh_samples_is_reported_and_resumes_on_one_process(capsys):
    shutil.copytree(FOLDERS / "run-v1-mesh", "run")
    texts = []
    for source in ("run", str(FOLDERS / "export-with-layouts.safetensors")):
        assert command(["sample", source, "--tokens", "20", "--temperature", "0"]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] and "8888" in texts[0]
    assert command(["report", "run"]) == 0 and "block2" in Path("run/report.html").read_text()
    assert (
        train("ddp", ["--resume", "run"]) == train("ddp", [*MESH_COMMAND.split(), "--out", "unbroken"]) == 0
    )
    assert len(losses("run")) == 6 and losses("run") == pytest.approx(losses("unbroken"), rel=1e-4)


@pytest.mark.parametrize(
    ("export", "folder", "flags"),
    [("without", "run-v1-command", COMMAND), ("with", "run-v1-mesh", MESH_COMMAND)],
    ids=["without layouts", "with layouts"],
)
def test_a_released_export_gives_the_weights_of_its_run(export, folder, flags):
    source = str(FOLDERS / f"export-{export}-layouts.safetensors")
    assert (
        train("ddp", [*flags.split(), "--init-from", source, "--lr", "0", "--steps", "1", "--out", "run"])
        == 0
    )
    stored, loaded = (CheckpointWeights(run / "checkpoint.h5") for run in (FOLDERS / folder, Path("run")))
    assert list(stored) == list(loaded) and all(np.array_equal(stored[name], loaded[name]) for name in stored)


def test_a_released_engine_checkpoint_with_frozen_parts_loads():
    engine = engine_with_a_frozen_trunk()
    notes = engine.load(FOLDERS / "engine-v1.h5")
    assert (notes["epoch"], engine.position.step, engine.weights_sha256()) == (3, 2, notes["hash"])

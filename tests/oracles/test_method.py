"""The measure, the fold, the references' independence, and what the command refuses."""

import ast
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from minitrain.cli.main import main
from minitrain.errors import RunError
from minitrain.nn.checks.relative_error import relative_error
from minitrain.oracles import recordings, reference_process, references
from minitrain.oracles.bounds import differences
from minitrain.oracles.cases import CASES, FRAMEWORKS, Case
from minitrain.recipes.catalogue import RECIPES


def notes(**gradients):
    return {"loss": np.ones(1)} | {
        f"1/gradients/{name}": np.array(value) for name, value in gradients.items()
    }


def faults(ours, theirs):
    return [(d.step, d.kind, d.name) for d in differences(ours, theirs, CASES[0]) if d.too_large]


def test_a_tensor_is_measured_against_its_largest_entry_or_the_floor():
    assert relative_error(np.array([1.0, 4.0]), np.array([0.0, 4.0])) == 0.25
    assert faults(notes(a=[1.0], b=[5e-13]), notes(a=[1.0], b=[0.0])) == []
    assert faults(notes(a=[1.0], b=[2e-12]), notes(a=[1.0], b=[0.0])) == [(1, "gradients", "b")]


@pytest.mark.parametrize("wrong", [{}, {"b": [math.nan]}, {"b": [math.inf]}, {"b": [1.0, 1.0]}])
def test_a_missing_misshapen_or_infinite_tensor_is_a_fault_on_either_side(wrong):
    right = notes(a=[1.0], b=[1.0])
    assert faults(notes(a=[1.0], **wrong), right) == [(1, "gradients", "b")]
    assert faults(right, notes(a=[1.0], **wrong)) == [(1, "gradients", "b")]


def test_the_loss_is_judged_at_every_step():
    theirs = {"loss": np.ones(9)}
    assert faults({"loss": 1 + 2e-10 * (np.arange(9) == 6)}, theirs) == [(7, "loss", "")]


def test_the_fold_shows_one_changed_entry_and_a_transposition():
    tensor = np.random.default_rng(0).normal(size=(101, 101))
    for index in (0, 5000, tensor.size - 1):
        changed = tensor.copy()
        changed.flat[index] += 1e-5
        assert relative_error(recordings.fold(changed), recordings.fold(tensor)) > 1e-8
    assert relative_error(recordings.fold(tensor.T), recordings.fold(tensor)) > 0.1


def test_every_recipe_has_a_small_stamped_recording():
    assert {case.recipe for case in CASES} == set(RECIPES)
    assert {path.stem for path in recordings.FOLDER.iterdir()} == set(map(str, CASES))
    assert sum(path.stat().st_size for path in recordings.FOLDER.iterdir()) < 2e6
    for case in CASES:
        recording = recordings.load(case)
        assert f'"{FRAMEWORKS[case.framework].modules[0]}": "' in recording["versions"].item()
        assert len(recording["loss"]) == case.usual_steps


def test_the_references_import_nothing_of_minitrain():
    imported = set()
    for path in Path(references.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add("." * node.level + (node.module or "").partition(".")[0])
    assert {"jax", "mlx", "torch"} < imported
    assert {name for name in imported if name.startswith((".", "minitrain"))} == {
        ".",
        ".exchange",
        ".gpt_in_torch",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mlx --recipe flax-cnn", "has mlx-resnet, mlp, gpt, not flax-cnn"),
        ("torch --precision fp16", "fp16 has one reference"),
        ("jax --recorded --steps 51", "has 50 steps"),
        ("jax --recorded --steps 0", "--steps must be"),
        ("jax --recorded --ranks 0", "--ranks must be"),
        ("jax --recorded --ranks 3 --tp-size 2", "--ranks must be a multiple"),
        ("jax --recorded --pp-size 0", "--pp-size must be"),
        ("jax --recorded --plot curves.doc", "--plot must be"),
        ("jax --python nowhere", "--python must be"),
        ("jax --python true", "does not run as a Python"),
    ],
)
def test_bad_arguments_leave_nothing(arguments, message, capsys, tmp_path):
    assert main(["oracle", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_missing_framework_gets_its_install_command(capsys):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    assert main(["oracle", "mlx", "--python", "bare/bin/python"]) == 2
    assert 'bare/bin/python -m pip install ".[mlx]"' in capsys.readouterr().err


def test_a_folder_in_use_is_refused(capsys, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["oracle", "jax", "--recorded", "--out", "."]) == 2
    assert "is not empty" in capsys.readouterr().err


def test_one_failing_replica_ends_the_other_and_is_quoted(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\n[ "$RANK" = 0 ] && exec sleep 600\necho it broke >&2\nexit 3\n')
    python.chmod(0o755)
    with pytest.raises(RunError, match=r"(?s)torch reference failed with status 3.*it broke"):
        reference_process.run_reference(Case("torch", "mlp"), str(python), tmp_path)

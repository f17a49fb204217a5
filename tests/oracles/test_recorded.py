"""Every recipe against the recording of its framework, and planted faults that the check must locate."""

import itertools
import json
import os
from pathlib import Path

import pytest

from minitrain.cli.main import main
from minitrain.oracles.cases import CASES

QUICK = {
    "jax-flax-cnn-fp64",
    "jax-haiku-resnet-fp64",
    "mlx-mlx-resnet-fp64",
    "xla-xla-convnet-fp64",
    "torch-mlp-fp64",
    "torch-gpt-fp64",
    "torch-llama-fp64",
}


@pytest.fixture(autouse=True)
def _without_plots(monkeypatch, request):
    if "plot" not in request.node.name:
        monkeypatch.setattr("minitrain.cli.oracle.save_plot", lambda *_, **__: None)


def oracle(capsys, *arguments):
    status = main(["oracle", *arguments, "--recorded", "--out", "out"])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if str(case) in QUICK else pytest.mark.slow) for case in CASES],
    ids=str,
)
def test_agrees_with_the_recording(case, capsys):
    status, printed = oracle(capsys, case.framework, "--recipe", case.recipe, "--precision", case.precision)
    assert (status, printed.count("PASS")) == (0, 1), printed
    assert all(what in printed for what in ("logits", "loss", "gradients", "weights", "evaluation logits"))
    assert ("BatchNorm" in printed) == (case.recipe not in ("mlp", "flax-cnn", "gpt", "llama"))
    if case.precision == "fp16":
        records = [json.loads(line) for line in Path("out/ours/metrics.jsonl").read_text().splitlines()]
        scales = [record["loss_scale"] for record in records]
        assert records[0]["skipped"] and scales[1] == scales[0] / 2
        assert any(later == 2 * earlier for earlier, later in itertools.pairwise(scales))


def test_another_stage_and_rank_count_leave_runs_and_a_plot(capsys):
    status, printed = oracle(capsys, "torch", "--stage", "zero1", "--ranks", "3", "--steps", "2")
    assert status == 0, printed
    assert "zero1 on 3 ranks against a recording of torch 2." in printed
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")
    assert main(["compare", "out/ours", "out/torch", "--tolerance", "1e-10"]) == 0
    assert "versions.torch" in capsys.readouterr().out


def test_the_gpt_agrees_with_the_recording_on_a_mesh(capsys):
    mesh = "--tp-size 2 --pp-size 2 --slices 4"
    status, printed = oracle(capsys, "jax", "--recipe", "gpt", "--steps", "2", *mesh.split())
    assert status == 0, printed
    ours, theirs = (json.loads(Path("out", side, "config.json").read_text()) for side in ("ours", "jax"))
    assert [ours[name] for name in ("ranks", "tp_size", "pp_size", "slices")] == [4, 2, 2, 4]
    assert [theirs[name] for name in ("ranks", "tp_size", "pp_size", "slices")] == [2, 1, 1, None]


def test_slices_that_do_not_fit_the_model_are_refused(capsys):
    status, printed = oracle(capsys, "jax", "--recipe", "gpt", "--slices", "3")
    assert status == 2 and "divides the 4 heads" in printed and "Traceback" not in printed


# Each fault is planted in the ranks' processes, as they start.
FAULTS = {
    "the replicas' gradients summed, not averaged": (
        "jax --recipe mlp",
        """
from dataclasses import replace
from minitrain import nn
from minitrain.recipes.catalogue import RECIPES
def doubled(logits, labels):
    losses, gradient = nn.cross_entropy(logits, labels)
    return losses, 2 * gradient
RECIPES["mlp"] = replace(RECIPES["mlp"], loss=doubled)
""",
        "step 1, gradients: fc2.bias",
    ),
    "the other BatchNorm variance": (
        "xla",
        """
from functools import partial
from minitrain import models
models.xla_convnet = partial(models.xla_convnet, unbiased=True)
""",
        "step 1, BatchNorm statistics: bn1.running_var",
    ),
    "bias correction switched on": (
        "mlx",
        """
from minitrain.optim import Adam
from minitrain.train import from_settings
from_settings.make_optimizer = lambda settings: Adam(bias_correction=True)
""",
        "step 1, weights: conv.weight",
    ),
    "SAME padding off by one at stride 2": (
        "jax --recipe haiku-resnet",
        """
from minitrain import nn
nn.Conv2d.padding_for = lambda self, x: ((1, 1), (1, 1))
""",
        "step 1, BatchNorm statistics: block6.branch.bn1.running_mean",
    ),
    "a loss scale that ignores overflow": (
        "jax --precision fp16",
        """
from minitrain.optim.loss_scale import LossScale
LossScale.update = lambda self, finite: None
""",
        "step 2, loss scale",
    ),
    "weight decay on the LayerNorms": (
        "torch --recipe gpt",
        """
from minitrain import models
def decaying(*arguments, gpt=models.gpt, **options):
    model = gpt(*arguments, **options)
    for parameter in model.named_parameters().values():
        parameter.decay = True
    return model
models.gpt = decaying
""",
        "step 1, weights: block1.attention.branch.norm.weight",
    ),
    "a stale recording": (
        "torch --recipe mlp",
        """
from minitrain.data import batching
batching.epoch_order = lambda examples, *_: batching.np.arange(examples)
""",
        "step 0, inputs of the recording: first batch",
    ),
}


@pytest.mark.parametrize(
    "fault", [*list(FAULTS)[:3], *(pytest.param(f, marks=pytest.mark.slow) for f in list(FAULTS)[3:])]
)
def test_a_planted_fault_is_caught_and_located(fault, capsys, monkeypatch, tmp_path):
    arguments, code, place = FAULTS[fault]
    (tmp_path / "planted").mkdir()
    (tmp_path / "planted" / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "planted"), prepend=os.pathsep)
    status, printed = oracle(capsys, *arguments.split(), "--steps", "2")
    assert status == 1
    assert f"FAIL: first at {place}, by" in printed

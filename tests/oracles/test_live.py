"""The real frameworks. `make oracles` installs them; one that is missing fails these tests."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from minitrain.cli.main import main
from minitrain.comm.supervision.spawn import run_ranks
from minitrain.data import load
from minitrain.oracles import recordings, references
from minitrain.oracles.bounds import differences
from minitrain.oracles.cases import CASES
from minitrain.oracles.check import OracleCheck
from minitrain.recipes.assembly import recipe_trainer
from minitrain.recipes.catalogue import RECIPES, recipe_settings
from tests.oracles.frameworks import python_for

pytestmark = pytest.mark.live

LOAD_EXPORT = """
import sys, numpy as np, torch
sys.path.append(sys.argv[1])
from references import in_torch
from safetensors.torch import load_file
model = getattr(in_torch, sys.argv[2])().double().eval()
model.load_state_dict(load_file("model.safetensors"), strict=True)
np.save("logits.npy", model(torch.from_numpy(np.load("x.npy")).permute(0, 3, 1, 2)).detach().numpy())
"""


@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_the_framework(case, tmp_path):
    outcome = OracleCheck(case, python=python_for(case.framework)).run(tmp_path)
    assert outcome.first_fault is None
    assert {d.kind for d in outcome.differences} >= {"logits", "loss", "gradients", "weights", "evaluation"}
    if case.precision == "fp16":
        assert 0 < outcome.theirs["skipped"].sum() < case.usual_steps
    if case.precision != "fp64":
        return

    # The recording is what the framework does today.
    fresh = recordings.folded(outcome.theirs, outcome.inputs)
    assert [d for d in differences(fresh, recordings.load(case), case) if d.too_large] == []

    # Its run folder is an ordinary one: the framework's weights and optimiser state can be trained on.
    folders = ("ours", case.framework)
    for folder in folders:
        more = ["-m", "minitrain.zero2", "--resume", folder, "--steps", case.usual_steps + 2]
        job = run_ranks(1, more, timeout=300)
        assert job.returncode == 0, job.stderr
    assert main(["compare", *folders, "--tolerance", "1e-10"]) == 0
    assert len({round(json.loads(Path(f, "summary.json").read_text())["test_loss"], 7) for f in folders}) == 1


@pytest.mark.parametrize(("recipe", "module"), [("xla-convnet", "ConvNet"), ("mlp", "MLP")])
def test_pytorch_loads_an_export_and_gives_the_same_logits(recipe, module):
    trainer = recipe_trainer(recipe_settings(recipe, data="fake", steps=5, precision="fp64", test_samples=10))
    trainer.fit("run")
    assert main(["export", "run", "--to", "model.safetensors"]) == 0
    images = load("fake").test.images[:20]
    keys = {"seed": 0, "step": 0, "indices": np.arange(20)}
    np.save("x.npy", RECIPES[recipe].preprocess(images, np.float64, training=False, **keys))
    home = Path(references.__file__).parents[1]
    subprocess.run([python_for("torch"), "-c", LOAD_EXPORT, home, module], check=True, timeout=300)
    np.testing.assert_allclose(np.load("logits.npy"), trainer.predict(images), rtol=0, atol=1e-12)

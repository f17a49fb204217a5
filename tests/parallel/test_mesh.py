"""Tensor and pipeline parallelism with ZeRO, against one process: to the bit if exact, and else in fp64."""

from itertools import product

import numpy as np
import pytest

from minitrain import Settings, Trainer, models, nn
from tests.ranks import on_ranks

RNG = np.random.default_rng(0)
VOCABULARY = 13  # It does not divide into 4 slices.
WINDOWS = RNG.integers(0, VOCABULARY, (25, 7))
TEXT = WINDOWS[:, :-1], WINDOWS[:, 1:]
IMAGES = RNG.standard_normal((25, 6, 6, 1)), RNG.integers(0, 3, 25)
STAGES = ("ddp", "zero1", "zero2", "zero3")

MODELS = {
    "gpt": lambda: models.gpt(VOCABULARY, layers=3, heads=4, width=16, context=6, dropout=0.1),
    "mlp": lambda: models.mlp((6, 6, 1), 3, hidden=(12, 8, 20, 7), dropout=0.2),
    "resnet": lambda: models.resnet((6, 6, 1), 3, depth=8, dropout=0.1),
}
# An epoch's batches are 11, 11 and 3: a short last micro-batch, and then fewer micro-batches than stages.
EXACT = {"exact": True, "micro_batch_size": 3, "clip_norm": 0.5, "ema": 0.5, "weight_decay": 0.01, "steps": 4}
KINDS = {
    "fp32": EXACT,
    "bf16": EXACT | {"precision": "bf16", "recompute": True, "overlap": True},
    "fp64": {"precision": "fp64", "micro_batch_size": 3, "optimizer": "sgd", "clip_norm": 0.5, "steps": 10},
}
# (ranks, T, P, schedule, stage)
MESHES = [
    (2, 2, 1, "1f1b", "zero3"),
    (4, 4, 1, "1f1b", "ddp"),
    *((ranks, 1, ranks, schedule, "zero2") for ranks, schedule in product((2, 3), ("1f1b", "gpipe"))),
    *((8, 2, 2, "1f1b", stage) for stage in STAGES),
]


def train(name, kind, comm, **mesh):
    data, loss = (TEXT, nn.token_cross_entropy) if name == "gpt" else (IMAGES, nn.cross_entropy)
    slices = 4 if kind != "fp64" and name != "resnet" else None
    settings = Settings(batch_size=11, eval_batch_size=9, lr=0.02, slices=slices, **KINDS[kind], **mesh)
    trainer = Trainer(MODELS[name](), data, data, settings, loss=loss, comm=comm)
    records = [trainer.step() for _ in range(settings.steps)]
    outcome = {"records": records, "evaluation": trainer.evaluate(), "outputs": trainer.predict(data[0][:10])}
    if settings.ema:
        with trainer.engine.averaged_weights():
            outcome["averaged"] = trainer.weights_sha256()
    return outcome | {"weights": trainer.weights(), "hash": trainer.weights_sha256()}


def on_meshes(world):
    found = {}
    for ranks, tp_size, pp_size, pipeline, stage in [(1, 1, 1, "1f1b", "ddp"), *MESHES]:
        for name, kind in product(MODELS, KINDS) if ranks == world.size else ():
            if name != "resnet" or tp_size == 1:
                mesh = {"tp_size": tp_size, "pp_size": pp_size, "pipeline": pipeline, "stage": stage}
                found[pipeline, stage, name, kind] = train(name, kind, world, **mesh)
    return found


def cases(*kinds):
    for mesh, name, kind in product(MESHES, MODELS, kinds):
        if name != "resnet" or mesh[1] == 1:
            marks = [pytest.mark.slow] * (mesh[0] >= 3)
            yield pytest.param(mesh, name, kind, marks=marks, id="-".join(map(str, (*mesh, name, kind))))


def compared(mesh, name, kind):
    """Each rank's outcome, beside that of one process."""
    alone = on_ranks(1, on_meshes)[0]["1f1b", "ddp", name, kind]
    return [(found[mesh[3], mesh[4], name, kind], alone) for found in on_ranks(mesh[0], on_meshes)]


@pytest.mark.parametrize(("mesh", "name", "kind"), list(cases("fp32", "bf16")))
def test_an_exact_run_has_one_hash_and_one_curve_on_any_mesh(mesh, name, kind):
    for found, alone in compared(mesh, name, kind):
        for key in ("records", "hash", "averaged", "evaluation"):
            assert found[key] == alone[key], key
        assert np.array_equal(found["outputs"], alone["outputs"])
        assert max(record["gradient_norm"] for record in found["records"]) > 0.5


@pytest.mark.parametrize(("mesh", "name", "kind"), list(cases("fp64")))
def test_any_mesh_matches_the_plain_layers_in_fp64(mesh, name, kind):
    for found, alone in compared(mesh, name, kind):
        for ours, theirs in zip(found["records"], alone["records"], strict=True):
            assert ours == pytest.approx(theirs, rel=1e-10, abs=0)
        assert found["evaluation"] == pytest.approx(alone["evaluation"], rel=1e-10, abs=0)
        for key, tensor in (alone["weights"] | {"outputs": alone["outputs"]}).items():
            ours = found["outputs"] if key == "outputs" else found["weights"][key]
            assert np.abs(ours - tensor).max() <= 1e-10 * np.abs(tensor).max(), key

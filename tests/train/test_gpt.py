"""The gpt recipe: one hash however it is spread, resuming, and starting from another model."""

import json
import math
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from minitrain.comm.supervision.spawn import run_ranks
from minitrain.errors import UsageError, UsageWarning
from minitrain.interop.export.to_safetensors import export_file
from minitrain.recipes.assembly import recipe_trainer
from minitrain.recipes.blueprint import Blueprint
from minitrain.recipes.catalogue import model_of_run, recipe_settings
from minitrain.runs.folder import read_config
from minitrain.train.from_settings import learning_rate
from minitrain.train.settings import Settings
from tests.ranks import on_ranks

STAGES = ("ddp", "zero1", "zero2", "zero3")
PRECISIONS = ("fp32", "fp64", "fp16", "bf16")
QUICK, SLOW = ("fp32", "bf16"), ("fp64", "fp16")
TINY = {"layers": 2, "heads": 2, "width": 8, "context": 6}
SHORT = {"batch_size": 7, "train_steps": 3, "warmup_steps": 1, "test_samples": 5, "eval_batch_size": 2}
EXACT = TINY | SHORT | {"exact": True, "micro_batch_size": 2, "dropout": 0.2}
TEXT = "Light is never known to follow crooked passages, nor to bend into the shadow. Æther!\n" * 8


def tokenizer_of_run(config):
    return Blueprint.from_config(config).open_tokenizer()


def trainer_for(comm=None, **given):
    return recipe_trainer(recipe_settings("gpt", **given), comm)


def in_every_way(world, folder, precisions):
    """Three steps, and the third again from the checkpoint that ddp wrote on one rank."""
    data, results = str(Path(folder, "text.txt")), {}
    for precision, (turn, stage) in product(precisions, enumerate(STAGES)):
        # Over the precisions, each stage meets each setting of the two switches.
        recompute, overlap = divmod(PRECISIONS.index(precision) ^ turn, 2)
        options = {"stage": stage, "precision": precision, "recompute": recompute, "overlap": overlap}
        trainer = trainer_for(world, data=data, **EXACT, **options)
        records = [trainer.step(), trainer.step()]
        if world.size == 1 and stage == "ddp":
            trainer.save(Path(folder, f"{precision}.h5"))
        records.append(trainer.step())
        whole = trainer.weights_sha256(), records, trainer.evaluate()
        trainer.load(Path(folder, f"{precision}.h5"))
        results[precision, stage] = whole, (trainer.step(), trainer.weights_sha256())
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return folder


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("precisions", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)], ids="-".join)
def test_one_hash_with_dropout_recompute_overlap_and_resuming(folder, precisions, ranks):
    alone = on_ranks(1, in_every_way, folder, precisions)[0]
    for results, precision, stage in product(
        on_ranks(ranks, in_every_way, folder, precisions), precisions, STAGES
    ):
        weights, records, _ = expected = alone[precision, "ddp"][0]
        assert not any(record.get("skipped") for record in records)
        assert results[precision, stage] == (expected, (records[-1], weights))


def test_bf16_differs_from_fp32_but_agrees(folder):
    alone = on_ranks(1, in_every_way, folder, QUICK)[0]
    (weights, _, test), (rounded_weights, _, rounded_test) = (alone[name, "ddp"][0] for name in QUICK)
    assert weights != rounded_weights
    assert rounded_test["loss"] == pytest.approx(test["loss"], rel=1e-3)


def test_it_learns(folder):
    shape = {"layers": 1, "heads": 2, "width": 32, "context": 8}
    trainer = trainer_for(data=str(folder / "text.txt"), **shape, lr=0.01, warmup_steps=5, train_steps=120)
    assert trainer.evaluate()["loss"] == pytest.approx(math.log(len(set(TEXT))), rel=0.02)
    for _ in range(120):
        trainer.step()
    after = trainer.evaluate()
    assert after["loss"] < 1
    assert after["accuracy"] > 0.65


def test_the_default_schedule():
    settings = recipe_settings("gpt")
    rates = [learning_rate(settings, t, settings.train_steps) for t in (0, 99, 100, 1050, 2000)]
    assert rates == pytest.approx([1e-3 / 101, 1e-1 / 101, 1e-3, 5.5e-4, 1e-4])
    assert recipe_settings("gpt", lr=3e-5).min_lr == pytest.approx(3e-6)
    with pytest.raises(UsageError, match="--min-lr"):
        recipe_settings("gpt", lr=3e-5, min_lr=1e-4)


def test_the_default_text_is_bundled():
    about = trainer_for(**TINY).about
    assert about["data_description"].startswith("opticks (bundled): 510,334 training and 56,704 test tokens")
    assert about["vocabulary"] == 91


@pytest.fixture(scope="module")
def run(folder):
    trainer = trainer_for(data=str(folder / "text.txt"), **TINY, **SHORT)
    trainer.fit(folder / "run")
    return folder / "run", trainer.weights_sha256()


def test_the_config_rebuilds_the_model_and_its_tokenizer(run):
    config = read_config(run[0])
    parameters = model_of_run(config).named_parameters()
    assert parameters["tokens.weight"].shape == (len(set(TEXT)), 8)
    assert sum(parameter.size for parameter in parameters.values()) == config["parameters"]
    tokenizer = tokenizer_of_run(config)
    assert tokenizer.encode("\n !").tolist() == [0, 1, 2]
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


@pytest.mark.parametrize(
    "damage",
    [{"vocabulary": "9"}, {"positions": None}, {"tokenizer": {"characters": "ab"}}, {"tokenizer": 3}],
)
def test_a_damaged_config_is_refused(run, damage):
    with pytest.raises(UsageError, match=f"config.json is damaged: its {next(iter(damage))}"):
        tokenizer_of_run(read_config(run[0]) | damage)


@pytest.mark.parametrize("inside", ["", "checkpoint.h5"])
def test_a_starting_model_brings_its_shape_and_tokenizer(run, inside):
    Path("other.txt").write_text("to bend the Light, " * 20)
    trainer = trainer_for(data="other.txt", init_from=str(run[0] / inside), context=4, heads=2)
    assert trainer.weights_sha256() == run[1]
    assert (trainer.settings.layers, trainer.settings.width, trainer.settings.context) == (2, 8, 4)
    assert trainer.about["positions"] == 6
    x, _ = trainer.train_examples.load(np.array([0]), trainer.settings)
    assert tokenizer_of_run(trainer.about).decode(x[0]) == "to b"
    assert trainer.about["tokenizer"] == read_config(run[0])["tokenizer"]


def test_an_export_is_a_starting_model(run, folder):
    tensors, _ = export_file(run[0], Path("gpt.safetensors"))
    trainer = trainer_for(data=str(folder / "text.txt"), init_from="gpt.safetensors")
    assert trainer.weights_sha256() == run[1]
    assert Blueprint.from_config(trainer.about) == Blueprint.from_config(read_config(run[0]))
    save_file(tensors, "bare.safetensors")
    with pytest.raises(UsageError, match="no export of a gpt or llama run"):
        trainer_for(init_from="bare.safetensors")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"layers": 4}, "--layers is 4, but .*run has 2"),
        ({"heads": 4}, "--heads is 4, but .*run has 2"),
        ({"width": 128}, "--width is 128, but .*run has 8"),
        ({"context": 7}, "knows only 6 positions"),
        ({"data": "new.txt"}, r"new.txt, line 2: 'Z' \(U\+005A\) is outside the vocabulary"),
        ({"data": "tokens.npy"}, "token 99, at position 40, is outside the vocabulary"),
        ({"init_from": "nowhere"}, "there is no .*nowhere"),
        ({"image_size": 28}, "--image-size does not apply"),
    ],
)
def test_what_does_not_fit_the_starting_model_is_refused(run, given, cause):
    Path("new.txt").write_text("to bend\nZ" + "to bend " * 20)
    np.save("tokens.npy", [1] * 40 + [99] + [1] * 60)
    with pytest.raises(UsageError, match=cause):
        trainer_for(**{"init_from": str(run[0])} | given)


def test_an_image_run_is_no_starting_model():
    with pytest.raises(UsageError, match="no run of --recipe gpt"):
        trainer_for(init_from=str(Path(__file__).parents[1] / "fixtures" / "run-v1-command"))


def test_a_run_on_bare_tokens_has_no_tokenizer():
    np.save("tokens.npy", np.arange(400) % 300)
    trainer_for(data="tokens.npy", **TINY, **SHORT).fit("run")
    config = read_config(Path("run"))
    assert config["vocabulary"] == 300
    assert tokenizer_of_run(config) is None
    with pytest.raises(UsageError, match=r"this is text, but .*run has no tokenizer"):
        trainer_for(init_from="run")


def test_a_resumed_run_needs_no_starting_model(run, folder):
    shutil.copytree(run[0], "start")
    given = {"data": str(folder / "text.txt"), "init_from": "start", "context": 4, **SHORT}
    expected = trainer_for(**given).fit("whole")["weights_sha256"]
    trainer_for(**given, steps=2).fit("part")
    shutil.rmtree("start")
    config = read_config(Path("part"))
    resumed = recipe_trainer(Settings.from_config(config | {"steps": None}), config=config)
    assert resumed.fit("part", resume=True)["weights_sha256"] == expected


def test_evaluations_are_smaller_for_a_large_vocabulary():
    np.save("tokens.npy", np.linspace(0, 50256, 3000).astype(np.uint16))
    given = {"data": "tokens.npy", **TINY, "context": 256}
    assert trainer_for(**given).settings.eval_batch_size == 2
    assert trainer_for(**given, eval_batch_size=8).settings.eval_batch_size == 8


def test_a_text_too_short_for_a_test_set_trains_with_a_warning():
    Path("short.txt").write_text(TEXT[:40])
    with pytest.warns(UsageWarning, match="there is no test set"):
        summary = trainer_for(data="short.txt", **TINY, **SHORT).fit("run")
    assert (summary["train_examples"], summary["test_examples"]) == (5, 0)


def test_activations_beyond_the_memory_are_refused(monkeypatch):
    monkeypatch.setattr("minitrain.train.memory_check.available_memory", lambda processes: 10**8)
    settings = recipe_settings("gpt", layers=1, heads=8, width=8, context=256, batch_size=1000)
    with pytest.raises(UsageError, match=r"too large for memory.*Try --micro-batch-size \d+"):
        recipe_trainer(settings).fit("run")
    assert not Path("run").exists()


@pytest.mark.slow
def test_from_the_command_line(folder):
    shutil.copy(folder / "text.txt", "text.txt")
    flags = "--recipe gpt --data text.txt --layers 1 --width 8 --context 6 --train-steps 4 --dropout 0.1"
    flags += " --exact --micro-batch-size 4"

    def weights(ranks, stage, arguments):
        job = run_ranks(ranks, ["-m", f"minitrain.{stage}", *arguments.split()])
        assert job.returncode == 0, job.stderr
        return json.loads(Path(arguments.split()[-1], "summary.json").read_text())["weights_sha256"]

    weights(2, "zero3", f"{flags} --steps 2 --out part")
    assert weights(3, "zero1", "--resume part") == weights(1, "ddp", f"{flags} --out whole")

    Path("text.txt").write_text(TEXT[::-1], encoding="utf-8")
    job = run_ranks(2, ["-m", "minitrain.ddp", "--resume", "part"])
    assert (job.returncode, job.stderr.count("the data has changed")) == (2, 1)
    job = run_ranks(1, ["-m", "minitrain", "predict", "part"])
    assert job.returncode == 2
    assert "minitrain sample part" in job.stderr

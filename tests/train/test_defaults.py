"""With default settings a run gives the right result, or is refused."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from minitrain import Engine, Metric, Settings, Trainer, launch, nn, optim
from minitrain.cli.main import main as command
from minitrain.cli.train import main
from minitrain.errors import RunError, UsageError
from minitrain.runs.checkpoint_file import CheckpointReader, write_checkpoint
from minitrain.runs.folder import read_config, read_records
from tests.fixtures import tiny
from tests.jobs import contents

DATA = tiny.examples(32)
SMALL = "--data fake --hidden 8 --train-samples 180 --test-samples 20"
GPT = "--recipe gpt --layers 1 --heads 1 --width 8 --context 4 --train-samples 60 --test-samples 4 --lr 1e-4"


def normalised():
    return nn.Sequential(nn.Linear(5, 6), nn.BatchNorm(6), nn.ReLU(), nn.Linear(6, 3))


def losses(folder):
    return [record["loss"] for record in read_records(Path(folder, "metrics.jsonl"))]


def as_stored_earlier(folder, **settings):
    config = read_config(Path(folder)) | settings
    del config["data_sample"]
    Path(folder, "config.json").write_text(json.dumps(config))
    reader = CheckpointReader(Path(folder, "checkpoint.h5"))
    tensors = [(name, reader.read(name)) for name in reader.names()]
    reader.close()
    reader.state["settings"] |= settings
    del reader.state["data_sample"]
    write_checkpoint(reader.path, tensors, 0, reader.state)


def test_batch_norm_keeps_its_groups_in_a_pipeline_and_on_other_ranks():
    def on_two(comm):
        def fit(out, **settings):
            model = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm(6), nn.ReLU(), nn.Linear(6, 3))
            Trainer(model, data, (), Settings(batch_size=8, **settings), comm=comm).fit(out)

        fit("pipeline", pp_size=2)
        fit("unbroken")
        fit("stopped", steps=2)
        fit("older", steps=2)

    data = DATA
    launch(on_two, ranks=2)
    Trainer(normalised(), DATA, (), Settings(batch_size=8)).fit("alone")
    assert losses("pipeline") == pytest.approx(losses("alone"), rel=1e-5)
    assert losses("unbroken") != pytest.approx(losses("alone"), rel=1e-3)

    loaded = Trainer(normalised(), DATA, (), Settings(batch_size=8))
    loaded.load("stopped")
    assert loaded.step()["loss"] == pytest.approx(losses("unbroken")[2], rel=1e-5)
    as_stored_earlier("older", micro_batch_size=None)
    for folder in ("stopped", "older"):
        Trainer(normalised(), DATA, (), Settings(batch_size=8)).fit(folder, resume=True)
        assert losses(folder) == pytest.approx(losses("unbroken"), rel=1e-5)


@pytest.mark.parametrize("sizes", [(8, 1), (8, 7), (31, None), (1, None)])
def test_one_value_per_channel_is_refused_before_the_first_step(sizes):
    with pytest.raises(UsageError, match="more than one value per channel"):
        Trainer(normalised(), DATA, (), Settings(batch_size=sizes[0], micro_batch_size=sizes[1]))


def test_one_value_per_channel_is_refused_in_an_own_loop_but_one_image_has_many():
    engine = Engine(normalised())
    y, cache = engine.forward(DATA[0][:1])
    with pytest.raises(UsageError, match="more than one value per channel"):
        engine.backward(np.ones_like(y), cache)
    model = nn.Sequential(nn.BatchNorm(1), nn.Flatten(), nn.Linear(5, 3))
    images = DATA[0].reshape(32, 5, 1, 1), DATA[1]
    assert math.isfinite(Trainer(model, images, (), Settings(batch_size=1)).step()["loss"])


class Noisy:
    def __init__(self, labels):
        self.labels, self.rng = labels, np.random.default_rng(id(self))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.rng.normal(size=5), self.labels[index]


def test_other_map_style_data_of_the_same_length_is_refused_but_random_augmentation_is_not():
    rows = list(zip(*DATA, strict=True))
    changed = [*rows[:7], (rows[7][0] + 1, rows[7][1]), *rows[8:]]
    for first, same, other in [
        (rows, rows[:], changed),
        (Noisy(DATA[1]), Noisy(DATA[1]), Noisy(2 - DATA[1])),
    ]:
        Trainer(nn.Linear(5, 3), first).fit("run", overwrite=True)
        Trainer(nn.Linear(5, 3), same).load("run")
        with pytest.raises(UsageError, match="other data"):
            Trainer(nn.Linear(5, 3), other).load("run")
        with pytest.raises(UsageError, match="the data has changed"):
            Trainer(nn.Linear(5, 3), other).fit("run", resume=True)


@pytest.mark.parametrize(
    ("settings", "own"),
    [
        ({"dropout": 0.5}, {}),
        ({"recipe": "gpt"}, {}),
        ({"hidden": (4,)}, {}),
        ({"data": "mnist"}, {}),
        ({"momentum": 0.9}, {}),
        ({"beta2": 0.9, "optimizer": "sgd"}, {}),
        ({"min_lr": 1e-4}, {}),
        ({"lr_decay_every": 5, "schedule": "cosine"}, {}),
        ({"epochs": 2, "train_steps": 5}, {}),
        ({"warmup_steps": 5}, {"schedule": lambda updates: 0.1}),
        ({"lr": 0.5}, {"schedule": lambda updates: 0.1}),
        ({"optimizer": "sgd"}, {"optimizer": optim.Adam()}),
        ({"momentum": 0.9, "optimizer": "sgd"}, {"optimizer": optim.SGD()}),
        ({"weight_decay": 0.5, "optimizer": "adamw"}, {"optimizer": optim.AdamW(0.1)}),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings, own):
    with pytest.raises(UsageError, match=f"^--{next(iter(settings)).replace('_', '-')} "):
        Trainer(nn.Linear(5, 3), DATA, (), Settings(**settings), **own)


def test_a_stored_run_with_ignored_settings_resumes_without_them():
    Trainer(nn.Linear(5, 3), DATA).fit("run")
    as_stored_earlier("run", dropout=0.5, momentum=0.9)
    assert Trainer(nn.Linear(5, 3), DATA, (), Settings(epochs=2)).fit("run", resume=True)["steps"] == 2


def test_a_stored_run_that_left_one_example_alone_resumes_with_another_size():
    Trainer(normalised(), DATA, (), Settings(batch_size=8, steps=2)).fit("run")
    as_stored_earlier("run", micro_batch_size=7)
    settings = Settings(batch_size=8, micro_batch_size=4)
    assert Trainer(normalised(), DATA, (), settings).fit("run", resume=True)["steps"] == 4


def test_a_missed_target_fails_a_program_too_after_the_run_is_saved():
    with pytest.raises(RunError, match="below the target"):
        Trainer(nn.Linear(5, 3), DATA, DATA, Settings(target_accuracy=1.0)).fit("run")
    assert Path("run/summary.json").exists()


def test_a_run_that_diverged_fails(capsys):
    assert main("ddp", f"{SMALL} --lr 1e38 --steps 5 --out run".split()) == 1
    assert "diverged" in capsys.readouterr().err and not Path("run/summary.json").exists()
    model = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 3))
    with pytest.raises(RunError, match="diverged"):
        Trainer(model, DATA, (), Settings(lr=1e38, train_steps=5)).fit()


def test_no_best_is_claimed_without_a_direction():
    def error(outputs, targets):
        return outputs.argmax(axis=1) != targets

    metrics = {"bare": error, "low": Metric(error, True), "high": Metric(error, False)}
    settings = Settings(lr=0.1, epochs=9)
    summary = Trainer(nn.Linear(5, 3), DATA, DATA, settings, metrics=metrics).fit("run")
    assert math.isnan(summary["best_test_bare"])
    assert summary["best_test_low"] == 1 - summary["best_test_accuracy"] < summary["best_test_high"]


@pytest.mark.parametrize("length", ["--train-steps 20", "--epochs 4"])
def test_the_default_warm_up_fits_the_run_and_stays_when_it_is_made_longer(length):
    assert main("ddp", f"{GPT} {length} --out run".split()) == 0
    assert max(record["lr"] for record in read_records(Path("run/metrics.jsonl"))) == pytest.approx(1e-4)
    assert main("ddp", ["--resume", "run", "--train-steps", "40", "--steps", "21"]) == 0
    assert read_config(Path("run"))["warmup_steps"] == 2


@pytest.mark.parametrize("name", ["config.json", "summary.json", "metrics.jsonl", "tensorboard/events"])
def test_overwrite_replaces_only_a_run(name):
    mine = Path("project", name)
    mine.parent.mkdir(parents=True)
    mine.write_text('{"stage": "mine"}')
    with pytest.raises(UsageError, match="no run folder"):
        Trainer(nn.Linear(5, 3), DATA).fit("project", overwrite=True)
    assert contents(mine.parent) == {mine.name: b'{"stage": "mine"}'}


def test_overwrite_replaces_only_a_tour():
    Path("report.html").write_text("mine")
    assert command(["tour", "--out", ".", "--overwrite"]) == 2
    assert contents(".") == {"report.html": b"mine"}


def test_an_escape_code_in_a_folders_name_stays_text(capsys):
    name = "run\x1b[2J\x9b"
    Trainer(nn.Linear(5, 3), DATA).fit(name)
    assert main("ddp", [*SMALL.split(), "--out", name]) == command(["report", name + "x"]) == 2
    assert command(["export", name, "--to", name + ".safetensors"]) == 0
    printed = "".join(capsys.readouterr())
    assert printed.count("run\\x1b[2J\\x9b") >= 4 and not {"\x1b", "\x9b"} & set(printed)

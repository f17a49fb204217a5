"""Activations in the summary, the table and the report, against sizes worked out by hand and against tracemalloc."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from benchmarks.planner import plan
from minitrain import Callback, Settings, Trainer, nn
from minitrain.cli.main import main
from minitrain.nn import containers
from minitrain.recipes.assembly import recipe_trainer
from minitrain.recipes.catalogue import recipe_settings
from tests.fixtures import tiny

DATA = np.ones((250, 30), np.float32), np.zeros(250, int)


def trainer(activation=nn.ReLU, **settings):
    hidden = nn.Linear(2000, 500), nn.ReLU(), nn.Linear(500, 500), nn.ReLU()
    model = nn.Sequential(nn.Linear(30, 2000), activation(), *hidden, nn.Linear(500, 2))
    return Trainer(model, DATA, settings=Settings(batch_size=100, bucket_size=10**8, **settings))


@pytest.mark.parametrize("stage", ["ddp", "zero3"])
@pytest.mark.parametrize(("precision", "size"), [("fp32", 4), ("bf16", 2)])
def test_a_buffer_that_two_layers_keep_counts_once(stage, precision, size, capsys):
    summary = trainer(stage=stage, precision=precision, micro_batch_size=50).fit("run")
    (memory,) = summary["memory_bytes"]
    assert memory["activations"] == 50 * (30 + 2000 + 500 + 500) * size
    assert memory["peak"] < memory["peak_with_activations"] <= memory["peak"] + memory["activations"]
    assert ["activations", f"{memory['activations'] / 1e6:.3f}"] in map(
        str.split, capsys.readouterr().out.splitlines()
    )


def test_the_count_is_what_python_finds_allocated():
    engine, found = (run := trainer(stage="ddp")).engine, {}
    tracemalloc.start()
    _, found["cache"] = engine.forward(DATA[0][:100].copy())
    allocated, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert run.fit("run")["memory_bytes"][0]["activations"] == pytest.approx(allocated, rel=0.02)


def test_only_one_step_pays_for_counting_and_it_is_a_full_one():
    class Watch(Callback):
        def before_update(self, trainer):
            counted.append(trainer.comm.meter.counts_activations)

    counted, resumed = [], trainer(epochs=2)
    trainer(steps=2).fit("run")
    resumed.callbacks.append(Watch())
    summary = resumed.fit("run", resume=True)
    assert counted == [True, True, False, False]  # It resumes at the short batch that ends an epoch.
    assert summary["memory_bytes"][0]["activations"] == 100 * 3030 * 4


def test_a_cache_may_be_a_dict():
    class Square(nn.Layer):
        def forward(self, x, context):
            return x * x, {"slope": 2 * x}

        def backward(self, dy, cache):
            return dy * cache["slope"]

    summary = trainer(Square).fit("run")
    assert summary["memory_bytes"][0]["activations"] == 100 * (3030 + 2000) * 4


@pytest.mark.parametrize("recipe", ["flax-cnn", "xla-convnet", "haiku-resnet"])
def test_what_recomputing_adds_is_foreseen(recipe, monkeypatch, capsys):
    """With the meter shown each recomputed cache too, it measures the sum of the two planned figures."""
    settings = recipe_settings(recipe, data="fake", batch_size=8, steps=1, test_samples=1, recompute=True)
    run, replay = recipe_trainer(settings), containers.replay

    def counted(*arguments):
        y, cache = replay(*arguments)
        run.comm.meter.track_activations(cache)
        return y, cache

    monkeypatch.setattr(containers, "replay", counted)
    summary = run.fit("run")
    row = plan(f"--recipe {recipe} --data fake --batch-size 8 --recompute --ranks 1")["zero3"]
    planned = row["memory_bytes"]["activations"] + row["recomputed_bytes"]
    assert summary["memory_bytes"][0]["activations"] == pytest.approx(planned, rel=0.02)
    assert summary["recomputed_bytes"] == [row["recomputed_bytes"]] != [0]
    assert f"about {row['recomputed_bytes'] / 1e6:.3f} MB more" in capsys.readouterr().out


def test_the_report_shows_them_and_still_opens_a_run_without():
    trainer().fit("run")
    assert main(["report", "run", str(tiny.RUN_V1), "--out", "page.html"]) == 0
    page = Path("page.html").read_text(encoding="utf-8")
    assert page.count("<th>activations</th>") == 1 and page.count("<th>state + buffers</th>") == 2
    assert "<th>activations</th><td>1.21</td>" in page

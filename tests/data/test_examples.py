"""Subsets across the classes, and batches that are not two arrays."""

import json
from collections import UserList
from pathlib import Path

import numpy as np
import pytest

from minitrain import Settings, Trainer, nn
from minitrain.cli import train
from minitrain.cli.main import main
from minitrain.data.subset import across_classes
from minitrain.errors import UsageError
from minitrain.train import examples
from minitrain.train.examples import Examples

LABELS = np.repeat([0, 1, 2], [60, 30, 10])
X = np.arange(100.0)[:, None]
PAIRS = list(zip(X, LABELS, strict=True))


class Folder(UserList):
    targets = LABELS.tolist()


@pytest.mark.parametrize(
    "source", [(X, LABELS), (X, np.eye(3)[LABELS]), (X, 1.0 * LABELS), PAIRS, Folder(PAIRS)]
)
def test_a_subset_of_a_sorted_set_has_every_class_in_proportion(source):
    x, _ = Examples(source, 10, None, None).load(np.arange(10), Settings())
    assert x.ravel().tolist() == [0, 1, 2, 3, 4, 5, 60, 61, 62, 90]
    assert across_classes(LABELS, 3).tolist() == [0, 60, 90]


def test_a_subset_of_a_shuffled_set_is_its_start():
    assert across_classes(np.random.default_rng(0).permutation(LABELS), 10) is None


def test_a_run_that_took_the_first_examples_keeps_them(monkeypatch):
    def fit(out, steps, **options):
        settings = Settings(train_samples=10, batch_size=5, train_steps=3, steps=steps)
        return Trainer(nn.Sequential(nn.Linear(1, 3)), (X, LABELS), (), settings).fit(out, **options)

    with monkeypatch.context() as patch:
        patch.setattr(examples, "across_classes", lambda labels, count: None)
        whole = fit("whole", 3)["weights_sha256"]
        fit("old", 1)
    fit("old", 2, resume=True)
    assert fit("old", 3, resume=True)["weights_sha256"] == whole
    fit("new", 1)
    assert fit("new", 3, resume=True)["weights_sha256"] == fit("other", 3)["weights_sha256"] != whole


def test_the_flags_and_predict_use_the_same_subset_and_a_run_is_no_data(capsys):
    images = np.random.default_rng(0).integers(0, 256, (100, 4, 4), np.uint8)
    np.savez("set.npz", x_train=images, y_train=LABELS, x_test=images, y_test=LABELS)
    flags = "--data . --hidden 4 --train-samples 20 --test-samples 10 --out run"
    assert train.main("ddp", flags.split()) == 0
    assert json.loads(Path("run/config.json").read_text())["data_subset"] == "across classes"
    capsys.readouterr()
    assert main(["predict", "run"]) == 0
    header, *rows = (line.split(",") for line in capsys.readouterr().out.splitlines())
    assert "".join(row[header.index("label")] for row in rows) == "0000001112"


@pytest.mark.parametrize(
    ("source", "collate", "cause"),
    [
        ({"x": X, "y": LABELS}, None, "the data is a dict"),
        (((X, X), LABELS), None, "the inputs are a tuple"),
        ((X, {"y": LABELS}), None, "the targets are a dict"),
        ([{"x": 1, "y": 0}] * 3, None, "pass a `collate` of your own"),
        ([({"ids": X[0]}, 0)] * 3, None, "the inputs are a dict of .'ids'"),
        ([((X[0], X), 0)] * 3, None, "the inputs have parts of different shapes"),
        ((X, LABELS), lambda batch: {"x": X[:3], "y": LABELS[:3]}, "collate returned a dict"),
        ((X, LABELS), lambda batch: (X[:3], X[:3], LABELS[:3]), "collate returned a tuple of 3"),
        ((X, LABELS), lambda batch: ((X[:3], X[:3]), LABELS[:3]), "inputs from collate are a tuple of 2"),
        ((X, LABELS), lambda batch: (X[:3], {"y": LABELS[:3]}), "targets from collate are a dict"),
    ],
)
def test_tuples_and_dicts_are_refused_with_advice(source, collate, cause):
    with pytest.raises(UsageError, match=cause):
        Examples(source, None, collate, None).load(np.arange(3), Settings())

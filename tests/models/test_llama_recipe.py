"""The llama recipe through the command line."""

import json
from pathlib import Path

import pytest

from minitrain.cli.main import main
from minitrain.cli.train import main as train_main
from minitrain.errors import UsageError
from minitrain.recipes.blueprint import Blueprint

SMALL = "--layers 1 --width 16 --kv-heads 2 --context 8 --train-samples 64 --test-samples 4 --batch-size 4"


def train(flags):
    return train_main("ddp", flags.split())


def read(path):
    return json.loads(Path(path).read_text())


def test_a_run_is_resumed_exported_and_started_from(capsys):
    new = f"--recipe llama {SMALL} --dropout 0.1 --train-steps 4"
    assert train(f"{new} --out whole") == train(f"{new} --steps 2 --out cut") == 0
    assert train("--resume cut --steps 4") == 0
    assert read("cut/summary.json")["weights_sha256"] == read("whole/summary.json")["weights_sha256"]

    assert main(["export", "whole", "--to", "model.safetensors"]) == 0
    further = "--init-from model.safetensors --context 12 --train-steps 1 --test-samples 4"
    assert train(f"--recipe llama {further} --out further") == 0
    config = read("further/config.json")
    assert (config["kv_heads"], config["ffn_width"], config["positions"]) == (2, 48, 12)
    assert train(f"--recipe gpt {further}") == 2
    assert "give --recipe llama" in capsys.readouterr().err

    del config["rope_theta"]
    with pytest.raises(UsageError, match="damaged"):
        Blueprint.from_config(config)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe gpt --kv-heads 2", "--kv-heads does not apply to the gpt recipe"),
        ("--recipe llama --kv-heads 3", "3 does not divide 4"),
        ("--recipe gpt --layers 1000000 --width 8", "--layers must be at most 10,000"),
    ],
)
def test_a_bad_shape_is_refused(flags, message, capsys):
    assert train(flags) == 2
    assert message in capsys.readouterr().err

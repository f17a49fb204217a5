"""A mistyped flag, command or choice is answered with the nearest one."""

import pytest

from minitrain.cli.common.flags import add_training_flags
from minitrain.cli.common.parser import Parser
from minitrain.cli.main import main
from minitrain.errors import UsageError


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("docter", "Did you mean doctor instead of docter?"),
        ("train", "python -m minitrain.ddp"),
        ("zero3 --epochs 1", "To train: python -m minitrain.zero3"),
        ("data fetc mnist", "Did you mean fetch instead"),
        ("plan --recipe mpl", "Did you mean mlp instead"),
        ("plan --paramters=1e9", "Did you mean --parameters instead of --paramters?"),
        ("course bundle 1 --fro autolab", "Did you mean --for instead"),
    ],
)
def test_commands(capsys, typed, hint):
    assert main(typed.split()) == 2
    assert hint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--epocs 2", "--epochs"),
        ("-epochs 2", "--epochs"),
        ("--LR 1", "--lr"),
        ("--learning-rate 1", "--lr"),
        ("--batchsize 4", "--batch-size"),
        ("--qqqq -1", None),
    ],
)
def test_training_flags(typed, meant):
    parser = Parser()
    add_training_flags(parser)
    with pytest.raises(UsageError) as refusal:
        parser.parse_args(["--seed", "1", *typed.split()])
    assert (f"Did you mean {meant} " in str(refusal.value)) if meant else ("mean" not in str(refusal.value))

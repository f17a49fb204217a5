"""`check_stages` names what is wrong with a model or a loss, and nothing that is right."""

import re
import warnings

import numpy as np
import pytest

from minitrain import check_stages, models, nn
from minitrain.errors import UsageError
from tests.ranks import on_ranks

X, Y = np.random.default_rng(0).normal(size=(12, 4)), np.arange(12) % 3


class Faulty(nn.Layer):
    """The identity, with or without a gain. Its backward pass is off by 1e-6 on one rank of several."""

    def __init__(self, rank, weights=False):
        self.rank = rank
        self.gain = nn.Parameter((8,), nn.init.constant(1.0)) if weights else None
        self.is_elementwise = not weights

    def forward(self, x, context):
        return x * (self.gain.data if self.gain else 1), x

    def backward(self, dy, cache):
        factor = 1 + 1e-6 * (self.rank == 1)
        if self.gain is None:
            return dy * factor
        self.gain.grad += (dy * cache).sum(axis=0) * factor
        return dy * self.gain.data


class Centred(nn.Layer):
    """It mixes examples, and keeps no statistics that would say so."""

    def forward(self, x, context):
        return x - x.mean(axis=0), None

    def backward(self, dy, cache):
        return dy - dy.mean(axis=0)


class SlightlyMixing(nn.Layer):
    """Too little for the Engine's trial of its claim to notice."""

    is_elementwise = True

    def forward(self, x, context):
        return x + 1e-8 * x.mean(axis=-1, keepdims=True), None

    def backward(self, dy, cache):
        return dy + 1e-8 * dy.mean(axis=-1, keepdims=True)


def divided_loss(outputs, targets):
    losses, doutputs = nn.cross_entropy(outputs, targets)
    return losses / len(outputs), doutputs / len(outputs)


def around(layer):
    return nn.Sequential(a=nn.Linear(4, 8), middle=layer, b=nn.Linear(8, 3))


def verdicts(world):
    warnings.simplefilter("ignore")
    experts = nn.MixtureOfExperts(8, [nn.Linear(8, 8) for _ in range(4)], balance=1.0)
    cases = {
        "no weights": (Faulty(world.rank), {"precision": "fp32"}),
        "no weights, in a pair": (Faulty(world.rank), {"tp_size": 2}),
        "weights": (Faulty(world.rank, weights=True), {"stage": "zero3", "precision": "fp32"}),
        "mixes features": (SlightlyMixing(), {"tp_size": 2}),
        "mixes examples": (Centred(), {"stage": "ddp"}),
        "meant to mix": (Centred(), {"stage": "ddp", "across_micro_batches": False}),
        "loss": (nn.ReLU(), {"loss": divided_loss, "stage": "ddp"}),
        "BatchNorm and loss": (nn.BatchNorm(8), {"loss": divided_loss, "stage": "ddp"}),
        "BatchNorm": (nn.BatchNorm(8), {"stage": "zero2"}),
        "experts": (experts, {"ep_size": 2, "stage": "zero1"}),
        "pipeline": (nn.GELU(), {"pp_size": 2, "pipeline": "zb-h1"}),
    }
    said = {}
    for name, (layer, options) in cases.items():
        try:
            said[name] = check_stages(around(layer), X, Y, steps=2, **options)
        except AssertionError as error:
            said[name] = re.sub(" +", " ", str(error))
    gpt, tokens = models.gpt(5, layers=1, heads=2, width=4, context=4), Y.reshape(3, 4)
    cuts = {"stage": "zero3", "tp_size": 2, "context_blocks": 2, "exact": True}
    said["blocks and slices"] = check_stages(
        gpt, tokens, tokens, loss=nn.token_cross_entropy, steps=1, **cuts
    )
    return said


@pytest.mark.parametrize(
    ("case", "parts"),
    [
        (
            "no weights",
            ["pass backward", "dx that middle returns", "micro-batch 1", "only rank 1", "1.00000"],
        ),
        ("no weights, in a pair", ["pass backward", "dx that middle returns", "only rank 1", "1.000001"]),
        ("weights", ["pass backward", "that middle computes for middle.gain", "only rank 1"]),
        ("mixes features", ["pass forward", "the output of middle"]),
        ("mixes examples", ["with micro-batches of", "pass forward", "the output of middle"]),
        ("loss", ["with micro-batches of", "pass loss"]),
        ("BatchNorm and loss", ["with micro-batches of", "pass loss"]),
    ],
)
def test_a_fault_is_named_on_every_rank(case, parts):
    first, second = on_ranks(2, verdicts)
    assert first[case] == second[case] and all(part in first[case] for part in parts), first[case]


@pytest.mark.parametrize("case", ["BatchNorm", "meant to mix", "experts", "pipeline", "blocks and slices"])
def test_what_is_right_raises_no_alarm(case):
    worst = on_ranks(2, verdicts)[0][case]
    assert isinstance(worst, dict) and max(worst.values()) < 1e-10, worst


def test_an_unknown_option_is_refused():
    with pytest.raises(UsageError, match=r"no option tp; it takes .*tp_size"):
        check_stages(around(nn.ReLU()), X, Y, tp=2)

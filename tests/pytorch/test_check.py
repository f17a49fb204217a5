"""Differences are planted in one of two twins, and `pytorch.check` must name each."""

import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest

from minitrain import Communicator, nn, optim, pytorch
from minitrain.errors import UsageError
from tests.ranks import ROOT

pytestmark = pytest.mark.live

X, Y = np.random.default_rng(0).standard_normal((8, 6, 4, 3)), np.arange(8) % 5


@pytest.fixture
def in_this_process(monkeypatch):
    """One rank, without the cost of starting a job."""
    monkeypatch.setattr(
        "minitrain.interop.pytorch.check.launch", lambda function, ranks: [function(Communicator())]
    )


def ours(**changed):
    layers = {
        "conv": nn.Conv2d(3, 4, 3, padding=1),
        "bn": nn.BatchNorm(4),
        "relu": nn.ReLU(),
        "pool": nn.MaxPool2d(2),
        "flat": nn.Flatten(),
        "drop": nn.Dropout(0.5),
        "fc": nn.Linear(24, 5),
        "norm": nn.LayerNorm(5),
        "out": nn.Linear(5, 5),
    }
    return nn.Sequential(**layers | changed)


def theirs(torch, **changed):
    t = torch.nn
    layers = {
        "conv": t.Conv2d(3, 4, 3, padding=1),
        "bn": t.BatchNorm2d(4),
        "relu": t.ReLU(inplace=True),
        "pool": t.MaxPool2d(2),
        "flat": t.Flatten(),
        "drop": t.Dropout(0.5),
        "fc": t.Linear(24, 5),
        "norm": t.LayerNorm(5),
        "out": t.Linear(5, 5),
    }
    return t.Sequential(OrderedDict(layers | changed))


def function(torch, f):
    return type("Function", (torch.nn.Module,), {"forward": lambda self, x: f(x)})()


def exempting_norms(module):
    norms = [*module.bn.parameters(), *module.norm.parameters()]
    others = [p for p in module.parameters() if not any(p is norm for norm in norms)]
    return [{"params": others}, {"params": norms, "weight_decay": 0}]


class Dense(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.weight = nn.Parameter((inputs, outputs), nn.init.normal(1))


class HalvedGradient(nn.ReLU):
    def backward(self, dy, cache):
        return super().backward(dy, cache) / 2


def test_the_example_runs_and_is_short():
    example = ROOT / "examples/against_pytorch.py"
    assert len(example.read_text().splitlines()) < 40
    job = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr
    assert float(job.stdout.split()[-1]) < 1e-7


def test_batchnorm_per_replica_is_named_and_its_cure_works(torch):
    with pytest.raises(AssertionError, match=r"step 1, in the output of layer bn.*per replica.*replicas=3"):
        pytorch.check(ours(), theirs(torch), X, Y, stage="ddp", ranks=3)
    assert pytorch.check(ours(), theirs(torch), X, Y, stage="zero2", ranks=3, replicas=3) < 1e-11


def test_twins_agree_and_are_left_as_they_were(torch, in_this_process):
    model, module = ours(), theirs(torch)
    before = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    groups = exempting_norms(module)
    for optimizer, torch_optimizer, l2 in (
        (optim.AdamW(0.1), torch.optim.AdamW(groups, weight_decay=0.1), 0),
        (optim.SGD(0.9), torch.optim.SGD(exempting_norms(module), 0.01, momentum=0.9, weight_decay=0.1), 0.1),
    ):
        options = {"optimizer": optimizer, "torch_optimizer": torch_optimizer, "l2": l2}
        assert pytorch.check(model, module, X, Y, ranks=1, **options) < 1e-9
    assert all(torch.equal(tensor, before[key]) for key, tensor in module.state_dict().items())
    assert model.layers["drop"].rate == module.drop.p == 0.5


def test_other_names_are_paired_in_order(torch, in_this_process):
    assert pytorch.check(ours(), torch.nn.Sequential(*theirs(torch)), X, Y, ranks=1) < 1e-11
    with pytest.raises(AssertionError, match=r"bn.running_mean \(PyTorch's 1.running_mean\)"):
        pytorch.check(
            ours(bn=nn.BatchNorm(4, momentum=0.1)), torch.nn.Sequential(*theirs(torch)), X, Y, ranks=1
        )


@pytest.mark.parametrize(
    ("here", "there", "message"),
    [
        ({"out": Dense(5, 5)}, None, "step 1, in the output of layer out.*missed transpose of out.weight"),
        ({"fc": Dense(24, 5)}, None, "before step 1, in the shape of fc.weight.*missed transpose"),
        ({"bn": nn.BatchNorm(4, eps=1e-6)}, None, "output of layer bn.*eps is 1e-06 here and 1e-05"),
        ({"norm": nn.LayerNorm(5, eps=1e-6)}, None, "output of layer norm.*eps is 1e-06 here and 1e-05"),
        ({"bn": nn.BatchNorm(4, momentum=0.1)}, None, "bn.running_mean.*0.1 here is 0.9 there"),
        ({"bn": nn.BatchNorm(4, unbiased=False)}, None, "bn.running_var.*unbiased=True"),
        ({"conv": nn.Conv2d(3, 4, 3, padding=((2, 0), (2, 0)))}, None, "output of layer conv.*its padding"),
        ({"relu": nn.GELU()}, None, "input of layer fc.*between layer bn and there"),
        ({"relu": HalvedGradient()}, None, "gradient of bn.bias.*a backward pass"),
        ({"last": nn.LogSoftmax()}, None, "in the outputs.*after layer out"),
        ({}, lambda x: x.permute(0, 2, 3, 1).flatten(1), "input of layer fc.*the flatten order"),
        ({}, lambda x: x.flatten(1) * x.new_empty(1).uniform_(), "draws random numbers"),
    ],
)
def test_a_difference_between_the_models_is_located(here, there, message, torch, in_this_process):
    module = theirs(torch, flat=function(torch, there)) if there else theirs(torch)
    with pytest.raises(AssertionError, match=message):
        pytorch.check(ours(**here), module, X, Y, ranks=1)


@pytest.mark.parametrize(
    ("optimizer", "kind", "exempt", "message"),
    [
        (optim.AdamW(0.01), "AdamW", False, "step 1, in the updated bn.weight.*decay exemptions"),
        (
            optim.AdamW(0.01, eps=1e-7),
            "AdamW",
            True,
            "step 1, in the updated conv.*eps is 1e-07 here and 1e-08",
        ),
        (optim.AdamW(0.01, beta2=0.99), "AdamW", True, "step 2, in the updated conv.*beta2 is 0.99 here"),
        (optim.AdamW(0.1), "AdamW", True, "weight decay is 0.1 here and 0.01"),
        (optim.AdamW(0.01), "Adam", True, "is `l2` here"),
    ],
)
def test_a_difference_between_the_optimisers_is_located(
    optimizer, kind, exempt, message, torch, in_this_process
):
    module = theirs(torch)
    made = getattr(torch.optim, kind)(
        exempting_norms(module) if exempt else module.parameters(), weight_decay=0.01
    )
    with pytest.raises(AssertionError, match=message):
        pytorch.check(ours(), module, X, Y, optimizer=optimizer, torch_optimizer=made, ranks=1)


def test_a_summed_loss_a_frozen_layer_and_eval_mode_are_named(torch, in_this_process):
    with pytest.raises(AssertionError, match=r"in the loss.*gives the sum"):
        pytorch.check(
            ours(), theirs(torch), X, Y, torch_loss=torch.nn.CrossEntropyLoss(reduction="sum"), ranks=1
        )
    module = theirs(torch)
    module.fc.requires_grad_(False)
    with pytest.raises(AssertionError, match=r"gradient of fc.bias.*frozen on one side"):
        pytorch.check(ours(), module, X, Y, ranks=1)
    with pytest.raises(AssertionError, match=r"output of layer bn.*eval\(\)"):
        pytorch.check(ours(), theirs(torch).eval(), X, Y, ranks=1)


def test_bad_arguments_are_refused(torch):
    with pytest.raises(UsageError, match="a minitrain model, and then"):
        pytorch.check(theirs(torch), ours(), X, Y)
    with pytest.raises(UsageError, match=r"one side only: out\.bias"):
        pytorch.check(ours(out=nn.Linear(5, 5, bias=False)), theirs(torch), X, Y)
    with pytest.raises(UsageError, match="give both"):
        pytorch.check(ours(), theirs(torch), X, Y, optimizer=optim.Adam())
    with pytest.raises(UsageError, match="none of the module's"):
        another = torch.optim.Adam(theirs(torch).parameters())
        pytorch.check(ours(), theirs(torch), X, Y, optimizer=optim.Adam(), torch_optimizer=another)
    with pytest.raises(UsageError, match="an example for each rank"):
        pytorch.check(ours(), theirs(torch), X[:1], Y[:1])


def test_a_warm_up_does_not_hide_another_momentum(torch, in_this_process):
    module = theirs(torch)
    warming = torch.optim.SGD(module.parameters(), 0.01, momentum=0.5)
    torch.optim.lr_scheduler.LambdaLR(warming, lambda step: step / 10)
    options = {"ranks": 1, "torch_optimizer": warming}
    assert pytorch.check(ours(), module, X, Y, optimizer=optim.SGD(0.5), **options) < 1e-9
    with pytest.raises(AssertionError, match=r"momentum is 0\.9 here and 0\.5"):
        pytorch.check(ours(), module, X, Y, optimizer=optim.SGD(0.9), **options)


@pytest.mark.parametrize("lr", [0, 1e-10])
def test_weights_that_do_not_move_prove_nothing(lr, torch, in_this_process):
    module = theirs(torch)
    still = torch.optim.SGD(module.parameters(), lr, momentum=0.5)
    with pytest.raises(UsageError, match="too little to compare"):
        pytorch.check(ours(), module, X, Y, ranks=1, optimizer=optim.SGD(0.9), torch_optimizer=still)


@pytest.mark.parametrize("kind", ["Dropout2d", "AlphaDropout", "FeatureAlphaDropout"])
def test_every_kind_of_dropout_is_turned_off(kind, torch, in_this_process):
    module = theirs(torch, relu=torch.nn.Sequential(torch.nn.ReLU(), getattr(torch.nn, kind)(0.5)))
    assert pytorch.check(ours(), module, X, Y, ranks=1) < 1e-9


def test_ignored_targets_are_left_out_of_the_mean_on_both_sides(torch, in_this_process):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    module = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    x, targets = np.arange(8).reshape(2, 4) % 5, np.array([[1, -100, -100, 2], [0, 4, 3, -100]])
    assert pytorch.check(model, module, x, targets, loss=nn.token_cross_entropy, ranks=1) < 1e-9


def test_a_mesh_agrees_and_a_wrong_layer_on_it_is_named(torch):
    mesh = {"tp_size": 2, "pp_size": 2}  # One replica, so BatchNorm sees the whole batch on both sides.
    assert pytorch.check(ours(), theirs(torch), X, Y, **mesh) < 1e-7
    with pytest.raises(AssertionError, match=r"on 2 rank.* the output of layer norm"):
        pytorch.check(ours(norm=nn.LayerNorm(5, eps=0.1)), theirs(torch), X, Y, pp_size=2)

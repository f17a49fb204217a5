"""`check_gradients` and `check_loss` find each broken rule, blame the right layer, and harm nothing."""

import numpy as np
import pytest

from minitrain import nn
from minitrain.errors import UsageWarning

X = np.random.default_rng(0).standard_normal((5, 3))
LABELS = np.array([0, 1, 2, 1, 0])


class Scale(nn.Layer):
    """y = a·x, with the one fault that it is given."""

    def __init__(self, fault=None):
        self.a = nn.Parameter((3,), nn.init.constant(1))
        self.fault, self.count = fault, 0

    def forward(self, x, context):
        y = x * self.a.data
        self.count += 1
        match self.fault:
            case "forward changes x":
                x *= 2
            case "forward changes weights":
                self.a.data *= 2
            case "forward returns nothing":
                return None
            case "forward returns y":
                return y
            case "np.random":
                y += np.random.default_rng().random()
            case "state":
                y += self.count
            case "float32":
                y = y.astype(np.float32).astype(np.float64)
            case "caches weights":
                return y, {"x": x, "a": self.a.data[::-1]}
            case "keeps x":
                self.x = x
        return y, {"x": x}

    def backward(self, dy, cache):
        gradient, dx = (dy * cache["x"]).sum(axis=0), dy * self.a.data
        match self.fault:
            case "rebinds":
                self.a.grad = self.a.grad + 0
            case "overwrites":
                self.a.grad[...] = 0
            case "skips":
                return dx
            case "changes dy":
                dy *= 0.5
            case "backward changes x":
                cache["x"] *= 2
            case "backward changes weights":
                self.a.data -= gradient
            case "wrong dx":
                dx *= 1.0001
        self.a.grad += gradient
        return None if self.fault == "backward returns nothing" else dx


class Composite(nn.Layer):
    def __init__(self, inner):
        self.parts = [inner]

    def forward(self, x, context):
        return self.parts[0].forward(x, context)

    def backward(self, dy, cache):
        return self.parts[0].backward(dy, cache)


def buried(layer):
    block = nn.Residual(nn.Sequential(nn.ReLU(), nn.Dropout(0.2), nn.ReLU(), Composite(layer)))
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm(3), block=nn.Recompute(block), last=nn.Linear(3, 2))


FAULTS = {
    "forward changes x": "forward changed x in place",
    "forward changes weights": r"forward changed the values of \S*a;",
    "forward returns nothing": "forward returned nothing",
    "forward returns y": r"forward returned a ndarray; .* \(y, cache\)",
    "np.random": "forward gave another output",
    "state": "forward gave another output",
    "float32": "backward has the wrong gradient",
    "rebinds": r"backward replaced the grad of \S*a ",
    "overwrites": r"backward has the wrong gradient for \S*a .* overwrites",
    "skips": "backward has the wrong gradient .* adds nothing",
    "changes dy": "backward changed dy in place",
    "backward changes x": "backward changed x in place",
    "backward changes weights": "backward changed the values of",
    "backward returns nothing": "backward returned nothing",
    "wrong dx": "backward has the wrong gradient for input",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_explained_alone_and_deep_in_a_model(fault):
    with pytest.raises(AssertionError, match=f"^Scale.{FAULTS[fault]}"):
        nn.check_gradients(Scale(fault), X)
    with pytest.raises(AssertionError, match=f"^layer block.branch.3.parts.0: Scale.{FAULTS[fault]}"):
        nn.check_gradients(buried(Scale(fault)), X)


@pytest.mark.parametrize(("fault", "said"), [("caches weights", "ZeRO-3"), ("keeps x", "sets self.x")])
def test_what_gives_right_gradients_here_is_one_warning(fault, said):
    with pytest.warns(UsageWarning, match=f"parts.0: Scale.forward .*{said}") as caught:
        nn.check_gradients(buried(Scale(fault)), X)
    assert len(caught) == 1


def test_a_frozen_parameter_needs_no_gradient():
    model = buried(Scale("skips"))
    model.layers["block"].freeze()
    model.layers["1"].freeze()
    assert "block.branch.3.parts.0.a" not in nn.check_gradients(model, X)


@pytest.mark.parametrize("seed", range(3))
def test_kinks_and_ties_do_not_fail_a_right_model(seed):
    images = np.random.default_rng(seed).standard_normal((3, 6, 6, 1))
    images[:, :3] = 0  # A plain background gives ties in the pool.
    block = nn.Residual(nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm(2), nn.ReLU()))
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.MaxPool2d(2, 1), nn.ReLU(), block, nn.ReLU())
    assert max(nn.check_gradients(model, images, seed=seed, samples=12).values()) <= 1e-6


def test_entries_on_or_near_a_kink():
    assert nn.check_gradients(nn.ReLU(), np.array([[0, 5e-7, -5e-8, 1]]))["input"] <= 1e-6
    with pytest.raises(AssertionError, match="on a kink"):
        nn.check_gradients(nn.ReLU(), np.zeros((2, 2)))


@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize("fault", [None, "rebinds", "forward changes weights"])
def test_a_model_in_use_is_left_as_it_was(fault, has_data):
    model = buried(Scale(fault))
    model.initialize()
    parameters, buffers = model.named_parameters().values(), model.named_buffers().values()
    values = [p.data.copy() for p in parameters]
    for parameter in () if has_data else parameters:  # As under ZeRO-3.
        del parameter.data, parameter.grad
    members = [*model.named_layers().values(), *parameters, *buffers]
    before = [dict(vars(member)) for member in members]
    for part in (model, model.layers["block"]):
        if fault:
            with pytest.raises(AssertionError):
                nn.check_gradients(part, X)
        else:
            nn.check_gradients(part, X)
    for member, attributes in zip(members, before, strict=True):
        assert vars(member).keys() == attributes.keys()
        assert all(vars(member)[key] is value for key, value in attributes.items())
    assert not any(buffer.observations for buffer in buffers)
    assert not has_data or all((p.data == old).all() for p, old in zip(parameters, values, strict=True))


def test_a_new_model_stays_initialised():
    model = buried(Scale())
    nn.check_gradients(model, X)
    assert model.forward(X, nn.Context())[0].shape == (5, 2)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("loss", [nn.cross_entropy, nn.nll])
def test_right_losses_pass(loss):
    assert nn.check_loss(loss, X, LABELS) <= 1e-6


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda losses, gradient: (losses, gradient / len(losses)), "that of a mean"),
        (lambda losses, gradient: (losses.mean(), gradient), "one loss per example"),
        (lambda losses, gradient: (losses, -gradient), r"wrong gradient \([^:]*$"),
        (lambda losses, gradient: (losses, gradient.T), "has shape"),
        (lambda losses, gradient: losses, "the pair"),
    ],
)
def test_wrong_losses_fail(spoil, said):
    with pytest.raises(AssertionError, match=said):
        nn.check_loss(lambda outputs, labels: spoil(*nn.cross_entropy(outputs, labels)), X, LABELS)


def test_a_loss_that_divides_by_the_batch_size_is_warned_of():
    with pytest.warns(UsageWarning, match="micro-batch size"):
        nn.check_loss(lambda x, labels: [part / len(x) for part in nn.cross_entropy(x, labels)], X, LABELS)

"""Layers say how they split: Llama's, a user's own, and those that say something false."""

import numpy as np
import pytest

from minitrain import Engine, models, nn
from minitrain.errors import UsageError
from tests.ranks import on_ranks

WINDOWS = np.random.default_rng(0).integers(0, 12, (4, 7))
X = np.random.default_rng(0).standard_normal((4, 8))


class Sharper(nn.CausalAttention):
    def forward(self, x, context):
        return super().forward(2 * x, context)

    def backward(self, dy, cache):
        return 2 * super().backward(dy, cache)


class HeadMeans(nn.Layer):
    """Subtracts each head's mean, times the head's number."""

    def __init__(self, heads):
        self.numbers = list(range(heads))

    def forward(self, x, context):
        heads = x.reshape(*x.shape[:-1], len(self.numbers), -1)
        return (heads - heads.mean(-1, keepdims=True) * np.array(self.numbers)[:, None]).reshape(
            x.shape
        ), None

    def backward(self, dy, cache):
        return self.forward(dy, None)[0]

    def split_rule(self):
        return nn.SplitRule(groups=len(self.numbers))

    def keep_groups(self, first, count):
        self.numbers = self.numbers[first : first + count]


class Forgetful(HeadMeans):
    def keep_groups(self, first, count):
        self.numbers = self.numbers[:count]


class Halves(nn.Layer):
    is_elementwise = True

    def forward(self, x, context):
        return np.subtract(*np.split(x, 2, axis=-1)), None


class Centred(nn.Layer):
    is_elementwise = True

    def forward(self, x, context):
        return x - x.mean(axis=-1, keepdims=True), None


MODELS = {
    "llama": lambda: models.llama(
        13, layers=1, heads=4, kv_heads=2, width=8, ffn_width=6, tied=False, dropout=0.2
    ),
    "own": lambda: nn.Sequential(
        tokens=nn.Embedding(12, 8),
        attention=nn.Sequential(
            qkv=nn.Linear(8, 24), heads=Sharper(2), means=HeadMeans(4), out=nn.Linear(8, 8)
        ),
        head=nn.Linear(8, 12),
    ),
}
MODELS["lora"] = lambda: nn.add_lora(MODELS["llama"](), 2)


def trained(name, **mesh):
    engine = Engine(MODELS[name](), precision="fp64", **mesh)
    for _ in range(3):
        engine.accumulate([(WINDOWS[:, :-1], WINDOWS[:, 1:])], nn.token_cross_entropy)
        engine.update(0.01)
    return engine.weights(), engine.placement["replicated"]


def refusal(layer, outputs=8):
    try:
        Engine(nn.Sequential(nn.Linear(8, 8), layer, nn.Linear(outputs, 3)), tp_size=2).forward(X)
    except UsageError as error:
        return str(error)


def everything(world):
    false = {"Halves": refusal(Halves(), 4), "Centred": refusal(Centred())}
    return {name: trained(name, tp_size=2) for name in MODELS} | false | {"Forgetful": refusal(Forgetful(2))}


@pytest.mark.parametrize("name", MODELS)
def test_a_split_model_trains_as_the_whole_one_does(name):
    weights, _ = on_ranks(2, everything)[0][name]
    for key, tensor in trained(name)[0].items():
        np.testing.assert_allclose(weights[key], tensor, atol=1e-9, rtol=0, err_msg=key)


def test_only_small_weights_stay_replicated():
    found = on_ranks(2, everything)[0]
    assert all(name.endswith("norm.weight") for name in found["llama"][1])
    assert found["own"][1] == ["tokens.weight", "attention.out.bias"]


@pytest.mark.parametrize("name", ["Halves", "Centred", "Forgetful"])
def test_a_false_rule_is_refused_by_the_layers_name(name):
    assert f"layer 1 ({name}) says" in on_ranks(2, everything)[1][name]

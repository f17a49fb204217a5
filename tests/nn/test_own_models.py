"""Models and inputs as people write them: reused layers, integers, NumPy scalars, bad labels."""

import dataclasses
import types

import ml_dtypes
import numpy as np
import pytest

from minitrain import nn
from minitrain.errors import UsageError, UsageWarning
from minitrain.nn.kernels.half import widen
from minitrain.nn.mixed_precision import with_storage
from minitrain.randomness import uniform_per_example

TRAINING = nn.Context()
HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
PRECISIONS = [np.dtype(np.float64), np.dtype(np.float32), *HALVES]


def passes(model, x, dtype=PRECISIONS[1]):
    model.initialize(dtype=dtype)
    stored = with_storage(model, dtype)
    y, cache = stored.forward(x, TRAINING)
    return y, cache, stored.backward(np.ones_like(y), cache)


@pytest.mark.parametrize("loss", [nn.cross_entropy, nn.nll])
@pytest.mark.parametrize(
    ("labels", "said"),
    [
        ([-1, 1], "label -1 "),
        ([0, 3], "label 3 "),
        ([0.0, 1.0], "float64"),
        (["cat", "dog"], "'cat'"),
        ([[1, 0, 0], [0, 1, 0]], "one-hot"),
        ([[0], [1]], r"not \(2, 1\)"),
        ([0], r"not \(1,\)"),
    ],
)
def test_bad_labels_are_refused(loss, labels, said):
    with pytest.raises(UsageError, match=said) as caught:
        loss(np.zeros((2, 3)), np.array(labels))
    assert "from 0 to 2" in str(caught.value)


@pytest.mark.parametrize("loss", [nn.cross_entropy, nn.nll])
def test_empty_batches_and_boolean_labels(loss):
    assert [part.shape for part in loss(np.zeros((0, 3)), np.array([]))] == [(0,), (0, 3)]
    assert (loss(np.eye(2), np.array([True, True]))[0] == loss(np.eye(2), [1, 1])[0]).all()


class Twice(nn.Layer):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, x, context):
        x, first = self.inner.forward(x, context)
        y, second = self.inner.forward(x, context)
        return y, (first, second)

    def backward(self, dy, cache):
        return self.inner.backward(self.inner.backward(dy, cache[1]), cache[0])


@pytest.mark.parametrize("dtype", PRECISIONS[1:3])
@pytest.mark.parametrize(
    "build",
    [
        lambda d: nn.Sequential(d, d),
        lambda d: nn.Sequential(Twice(d)),
        lambda d: nn.Recompute(Twice(d)),
        lambda d: nn.Sequential(nn.Recompute(d), nn.Recompute(nn.Recompute(d))),
    ],
)
def test_one_dropout_used_twice_draws_twice(build, dtype):
    dropout = nn.Dropout(0.5)
    model, x = build(dropout), np.ones((4, 1000), dtype)
    y, _, dx = passes(model, x, dtype)
    assert (y != 0).mean() == pytest.approx(0.25, abs=0.03)
    assert (dx == y).all() and (passes(model, x, dtype)[0] == y).all()
    first = uniform_per_example(np.arange(4), 1000, "dropout", 0, 0, dropout.name) >= 0.5
    assert not y[~first].any()


def test_a_layer_that_keeps_its_context_can_run_forward_again():
    class Again(Twice):
        def forward(self, x, context):
            return self.inner.forward(x, context)[0], (x, context)

        def backward(self, dy, cache):
            return self.inner.backward(dy, self.inner.forward(*cache)[1])

    y, _, dx = passes(nn.Sequential(Again(nn.Dropout(0.5))), np.ones((4, 50), np.float32))
    assert (dx == y).all()


def test_a_frozen_batch_norm_uses_its_running_statistics_and_observes_nothing():
    layer, x = nn.BatchNorm(2, eps=0), np.arange(8, dtype=np.float32).reshape(4, 2)
    layer.freeze()
    y, _, dx = passes(layer, x)
    assert (y == x).all() and (dx == 1).all()
    assert not layer.running_mean.observations and not layer.running_var.observations


def test_an_initialiser_of_another_shape():
    layer = nn.Linear(4, 8, weight_init=lambda rng, shape: np.arange(8), bias_init=lambda rng, shape: 1.0)
    with pytest.warns(UsageWarning, match=r"weight returned shape \(8,\), not \(4, 8\)") as caught:
        layer.initialize()
        layer.initialize()
    assert len(caught) == 1 and (layer.weight.data == np.arange(8)).all()
    with pytest.raises(UsageError, match=r"weight returned shape \(8, 4\)"):
        nn.Linear(4, 8, weight_init=lambda rng, shape: np.ones((8, 4))).initialize()


class Embedding(nn.Layer):
    def __init__(self):
        self.table = nn.Parameter((1003, 2), nn.init.normal(1))

    def forward(self, x, context):
        return self.table.data[x], x

    def backward(self, dy, cache):
        np.add.at(self.table.grad, cache, dy)


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("kind", [np.int64, np.uint16])
def test_tokens_reach_an_embedding_unchanged(dtype, kind):
    model = nn.Sequential(nn.Flatten(), nn.Residual(Embedding(), Embedding()))
    tokens = np.array([[[1001, 1002]]], kind)
    y, _, dx = passes(model, tokens, dtype)
    assert y.dtype == dtype and dx is None
    for parameter in model.named_parameters().values():
        assert np.flatnonzero(widen(parameter.grad)[:, 0]).tolist() == [1001, 1002]
    assert "input" not in nn.check_gradients(model, tokens)


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("kind", [np.int64, np.uint8])
@pytest.mark.parametrize(
    "first",
    [
        nn.Conv2d(2, 2, 3, padding=1),
        nn.Linear(2, 2),
        nn.BatchNorm(2),
        nn.LayerNorm(2),
        nn.MaxPool2d(2),
        nn.AvgPool2d(2),
        nn.GlobalAvgPool(),
        nn.ReLU(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_integer_images_give_what_their_floats_give(first, kind, dtype):
    model, images = (
        nn.Sequential(first, nn.Linear(2, 3)),
        np.random.default_rng(0).integers(256, size=(2, 4, 4, 2)),
    )
    results = []
    for x in (images.astype(kind), images.astype(dtype)):
        y = passes(model, x, dtype)[0]
        results.append([widen(y), *(widen(p.grad) for p in model.named_parameters().values())])
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)


@pytest.mark.parametrize("dtype", HALVES)
def test_16_bits_do_not_hide_a_replaced_gradient(dtype):
    class Replaces(nn.Linear):
        def backward(self, dy, cache):
            self.weight.grad = self.weight.grad + 1
            return dy

    layer = Replaces(2, 2)
    passes(layer, np.ones((1, 2), dtype), dtype)
    assert layer.weight.grad.dtype == np.float32 and layer.bias.grad.dtype == layer.weight.data.dtype == dtype


class Blocks(nn.Chain):
    def __init__(self):
        self.width = 3
        self.blocks = [nn.Linear(3, 3), nn.GELU(), nn.Linear(3, 3, bias=False)]


@pytest.mark.parametrize("dtype", HALVES)
def test_a_chain_keeps_16_bit_activations(dtype):
    model = Blocks()
    _, cache, _ = passes(model, np.ones((2, 3), dtype), dtype)
    assert [kept.dtype for kept in cache] == [dtype] * 3
    stored = with_storage(model, dtype).named_parameters().values()
    assert {parameter.name: parameter for parameter in stored} == model.named_parameters()


def test_numpy_scalars_give_the_bits_of_python_numbers():
    def run(real, whole):
        model = nn.Sequential(
            nn.Conv2d(whole(1), whole(2), whole(3), stride=whole(1), padding=whole(1)),
            nn.BatchNorm(whole(2), eps=real(1e-3), momentum=real(0.9)),
            nn.AvgPool2d(whole(3)),
            nn.LayerNorm(whole(2), eps=real(1e-3)),
            nn.Dropout(real(0.3)),
        )
        y, _, dx = passes(model, np.random.default_rng(0).random((2, 6, 6, 1), np.float32))
        return y.tobytes(), dx.tobytes(), repr(model)

    assert run(np.float64, np.int64) == run(float, int)


def test_repr():
    blocks, head = Blocks(), nn.Linear(3, 3)
    head.weight = blocks.blocks[0].weight
    model = nn.Sequential(nn.BatchNorm(3), body=nn.Recompute(blocks), again=blocks.blocks[1], head=head)
    model.layers["0"].freeze()
    lines = [
        "Sequential(): 30 parameters, 6 frozen",
        "  0: BatchNorm(eps=1e-05, unbiased=True, weight=(3,) frozen, bias=(3,) frozen, momentum=0.9, debias=False)",
        "  body: Recompute()",
        "    Blocks(width=3)",
        "      blocks.0: Linear(weight=(3, 3), bias=(3,))",
        "      blocks.1: GELU()",
        "      blocks.2: Linear(bias=None, weight=(3, 3))",
        "  again: same as body.blocks.1",
        "  head: Linear(weight=body.blocks.0.weight, bias=(3,))",
    ]
    assert repr(model).splitlines() == lines
    model.initialize()
    assert repr(model).splitlines() == lines
    assert repr(head.bias) == "Parameter((3,), name='head.bias', frozen=False, decay=True)"


@dataclasses.dataclass(slots=True)
class Box:
    item: object


@pytest.mark.parametrize("hide", [lambda item: {item}, Box, lambda item: types.SimpleNamespace(item=[item])])
def test_parameters_that_would_never_train_are_refused(hide):
    inner = nn.Linear(2, 2)
    model = nn.Sequential(Twice(hide(inner)))
    with pytest.raises(UsageError, match=r"inner\..*weight would never train"):
        model.initialize()
    inner.initialize()
    with pytest.warns(UsageWarning, match="would never train"):
        model.initialize()
    inner.freeze()
    model.initialize()


def test_a_sequentials_layers_are_read_and_replaced_by_name():
    model = nn.Sequential(body=nn.Sequential(fc=nn.Linear(2, 3), act=nn.ReLU()), head=nn.Linear(3, 4))
    model.body.act, model.head = nn.GELU(), nn.Linear(3, 5)
    same = nn.Sequential(body=nn.Sequential(fc=nn.Linear(2, 3), act=nn.GELU()), head=nn.Linear(3, 5))
    x = np.ones((1, 2), np.float32)
    assert np.array_equal(passes(model, x)[0], passes(same, x)[0]) and repr(model) == repr(same)
    with pytest.raises(AttributeError, match="no layer haed to replace, only body, head"):
        model.haed = nn.ReLU()
    with pytest.raises(AttributeError, match="its layers are body, head"):
        model.haed.freeze()
    with pytest.raises(TypeError, match=r"must be an instance of nn\.Layer"):
        model.head = None

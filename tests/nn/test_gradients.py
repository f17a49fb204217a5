"""Every backward pass against finite differences, in float64, on seeded random shapes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minitrain import nn

small = st.integers(1, 5)
seeds = st.integers(0, 1000)
sides = st.tuples(st.integers(0, 3), st.integers(0, 3))
paddings = st.sampled_from(["SAME", "VALID", 0, 1, 2]) | st.tuples(sides, sides)


def check(layer, shape, seed, **options):
    x = np.random.default_rng(seed).standard_normal(shape)
    errors = nn.check_gradients(layer, x, seed=seed, samples=12, **options)
    assert set(errors) == {"input", *layer.named_parameters()}


@given(st.lists(small, min_size=1, max_size=2), small, small, st.booleans(), seeds)
def test_linear(leading, inputs, outputs, bias, seed):
    check(nn.Linear(inputs, outputs, bias=bias), (*leading, inputs), seed)


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.GELU(), nn.Flatten(), nn.LogSoftmax(), nn.Dropout(0.4)])
@given(shape=st.lists(small, min_size=2, max_size=4), seed=seeds)
def test_layers_without_parameters(layer, shape, seed):
    check(layer, shape, seed)


@pytest.mark.parametrize("stride", [1, 2, 3])
@given(small, small, st.integers(1, 4), paddings, st.booleans(), st.tuples(small, small, small), seeds)
def test_convolution(stride, inputs, outputs, size, padding, bias, extent, seed):
    layer = nn.Conv2d(inputs, outputs, size, stride=stride, padding=padding, bias=bias)
    check(layer, (extent[0], size + extent[1] - 1, size + extent[2] - 1, inputs), seed)


@pytest.mark.parametrize("kind", [nn.MaxPool2d, nn.AvgPool2d])
@given(st.integers(1, 3), st.integers(1, 3), st.tuples(small, small, small, small), seeds)
def test_pooling(kind, size, stride, extent, seed):
    check(kind(size, stride), (extent[0], size + extent[1] - 1, size + extent[2] - 1, extent[3]), seed)


@pytest.mark.parametrize("layer", [nn.GlobalAvgPool(), nn.Shortcut(2, 3)])
@given(shape=st.tuples(small, small, small, small), seed=seeds)
def test_image_layers_without_parameters(layer, shape, seed):
    check(layer, shape, seed)


@given(st.integers(3, 6), st.just(()) | st.tuples(small, small), small, st.booleans(), seeds)
def test_batch_norm(count, image, channels, training, seed):
    check(nn.BatchNorm(channels), (count, *image, channels), seed, context=nn.Context(training=training))


@given(st.lists(small, min_size=1, max_size=3), st.integers(3, 6), seeds)
def test_layer_norm(leading, features, seed):
    check(nn.LayerNorm(features), (*leading, features), seed)


@given(small, st.integers(3, 6), seeds)
def test_nested_containers_with_a_tied_layer(channels, side, seed):
    tied = nn.Conv2d(channels, channels, 3, padding=1)
    widening = nn.Residual(nn.Conv2d(channels, channels + 2, 3, stride=2, padding="SAME"), nn.Shortcut(2, 1))
    model = nn.Sequential(
        nn.Residual(tied), nn.Recompute(nn.Sequential(nn.GELU(), nn.Dropout(0.3), tied)), widening
    )
    check(model, (2, side, side, channels), seed)


@pytest.mark.parametrize("loss", [nn.cross_entropy, nn.nll])
@given(small, small, seeds)
def test_losses(loss, count, classes, seed):
    labels = np.random.default_rng(seed).integers(0, classes, count)

    class AsLayer(nn.Layer):
        def forward(self, x, context):
            return loss(x, labels)

        def backward(self, dy, cache):
            return dy[:, None] * cache

    check(AsLayer(), (count, classes), seed)


class Overwrites(nn.Linear):
    def backward(self, dy, cache):
        self.weight.grad[...] = 0
        return super().backward(dy, cache)


class WrongInputGradient(nn.Linear):
    def backward(self, dy, cache):
        return 1.001 * super().backward(dy, cache)


@pytest.mark.parametrize(("kind", "named"), [(Overwrites, "weight"), (WrongInputGradient, "input")])
def test_the_check_names_a_wrong_gradient(kind, named):
    with pytest.raises(AssertionError, match=f"wrong gradient for {named} "):
        check(kind(3, 4), (2, 3), 0)

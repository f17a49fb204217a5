import numpy as np
import pytest

from harness.checks import expect_close, random, remember
from layers import TRAINING, check_backward, check_keeps_float32, output, prepared
from minitrain import nn

EVALUATION = nn.Context(training=False)
SHAPES = pytest.mark.parametrize("shape", [(6, 3), (2, 3, 4, 3)], ids=["rows", "images"])
LIKELY = {
    "weight": remember("dγ pairs dy with x̂, not with x or y."),
    "bias": remember("dβ sums dy over every axis but the last."),
    "dx": remember("in training, μ and σ depend on x, which adds two terms; in evaluation they do not."),
}


def example(shape, **options):
    """Also each channel's values, as a row."""
    layer, x = prepared(nn.BatchNorm(3, eps=0.1, **options)), random("x").normal(2, 3, size=shape)
    layer.running_mean.data[...], layer.running_var.data[...] = random("running").uniform(1, 2, size=(2, 3))
    return layer, x, x.reshape(-1, 3).T


@SHAPES
def test_training_gives_each_channel_the_mean_beta_and_a_slope_of_gamma_over_sigma(shape):
    layer, x, channels = example(shape)
    y = output(layer, x)
    expect_close("y's shape", np.shape(y), shape)
    lines = np.array([np.polyfit(*pair, 1) for pair in zip(channels, y.reshape(-1, 3).T, strict=True)])
    gamma, variance = layer.weight.data, channels.var(axis=1)
    suspects = {
        "the variance was divided by m − 1, not m.": gamma / np.sqrt(channels.var(axis=1, ddof=1) + 0.1),
        "eps belongs under the root.": gamma / (np.sqrt(variance) + 0.1),
    }
    likely = remember("the statistics must be taken over every axis but the last, with self.eps.")
    expect_close(
        "The slope of y against x", lines[:, 0], gamma / np.sqrt(variance + 0.1), likely, suspects=suspects
    )
    expect_close("Each channel's mean of y", y.reshape(-1, 3).mean(axis=0), layer.bias.data, likely)


def test_evaluation_uses_the_running_statistics():
    layer, _, _ = example((6, 3))
    steps = np.array([[0.0], [1.0], [-2.0]])
    x = layer.running_mean.data + steps * np.sqrt(layer.running_var.data + 0.1)
    want = layer.bias.data + steps * layer.weight.data
    expect_close(
        "y in evaluation", output(layer, x, EVALUATION), want, "the batch's own statistics were used."
    )


@SHAPES
@pytest.mark.parametrize("context", [TRAINING, EVALUATION], ids=["training", "evaluation"])
def test_gradients_match_finite_differences(shape, context):
    layer, x, _ = example(shape)
    check_backward(layer, x, LIKELY, context)
    check_keeps_float32(layer, x)


@pytest.mark.parametrize("unbiased", [True, False])
def test_backward_reports_the_statistics_and_nothing_updates_them(unbiased):
    layer, x, channels = example((2, 3, 4, 3), unbiased=unbiased)
    before = [layer.running_mean.data.copy(), layer.running_var.data.copy()]
    y, cache = layer.forward(x, TRAINING)
    layer.backward(np.ones_like(y), cache)
    after = [layer.running_mean.data, layer.running_var.data]
    expect_close(
        "The running statistics' `data`", after, before, remember("only the trainer may change them.")
    )
    expect_close(
        "running_mean.observed", layer.running_mean.observed, channels.mean(axis=1), "it was not set."
    )
    want, likely = (
        channels.var(axis=1, ddof=int(unbiased)),
        remember("it is the variance, times m/(m−1) if `unbiased`."),
    )
    expect_close("running_var.observed", layer.running_var.observed, want, likely)

import numpy as np

from harness.checks import expect_close, random, remember
from layers import Stretch, check_backward, output, prepared
from minitrain import nn

ORDER = remember("backward must go from the last layer to the first, giving each its own cache.")


def test_layers_run_in_order_with_the_context():
    model, x = prepared(nn.Sequential(Stretch(), last=Stretch())), random("x").normal(size=(3, 2))
    a, b = (parameter.data for parameter in model.named_parameters().values())
    expect_close(
        "y",
        output(model, x),
        np.sin(b * np.sin(a * x)),
        remember("each layer takes the one before's output."),
    )
    y = output(model, x, nn.Context(training=False))
    expect_close("y in evaluation", y, np.sin(b * (np.sin(a * x) + 1)) + 1, "the context was not passed on.")


def test_gradients_of_a_nested_model_with_a_layer_used_twice():
    twice = Stretch()
    model = prepared(nn.Sequential(twice, nn.Sequential(Stretch(), Stretch()), twice, Stretch()))
    likely = dict.fromkeys(["dx", *model.named_parameters()], ORDER)
    check_backward(model, random("x").normal(size=(3, 2)), likely)


def test_no_layers_is_the_identity():
    x = random("x").normal(size=(3, 2))
    expect_close("y", output(nn.Sequential(), x), x)
    check_backward(nn.Sequential(), x, {"dx": remember("with no layers, dx is dy.")})

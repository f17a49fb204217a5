import numpy as np
import pytest

from harness.checks import expect_close, random, remember
from layers import Stretch, check_backward, output, prepared
from minitrain import nn


@pytest.mark.parametrize("identity", [True, False], ids=["identity", "projection"])
def test_values_and_gradients(identity):
    layer = prepared(nn.Residual(Stretch(), None if identity else Stretch()))
    x = random("x").normal(size=(3, 4))
    through = np.sin(layer.branch.a.data * x)
    around = x if identity else np.sin(layer.shortcut.a.data * x)
    expect_close(
        "y", output(layer, x), through + around, suspects={"self.shortcut was not run.": through + x}
    )
    both = remember("dy goes down both paths, and dx is the sum of what comes back.")
    check_backward(layer, x, dict.fromkeys(["dx", *layer.named_parameters()], both))

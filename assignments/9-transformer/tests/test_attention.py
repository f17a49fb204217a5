import numpy as np
from sequences import attended

from harness.checks import expect_close, random, remember
from layers import TRAINING, check_backward, check_keeps_float32, output, slopes
from minitrain import nn


def test_dv_then_dq_then_dk():
    layer, rng = nn.CausalAttention(2), random("x")
    x, dy = rng.normal(size=(2, 4, 3 * 6)), rng.normal(size=(2, 4, 6))
    expect_close("y", output(layer, x), attended(x, 2), "the forward pass is wrong; mend that first.")
    want = slopes(lambda: np.sum(layer.forward(x, TRAINING)[0] * dy), x)
    dx = layer.backward(dy.copy(), layer.forward(x, TRAINING)[1])
    expect_close("The shape of dx", np.shape(dx), x.shape, remember("dq, dk and dv are each shaped as q is."))
    got, true = (dict(zip("QKV", np.split(array, 3, axis=2), strict=True)) for array in (dx, want))
    for part, likely in {
        "V": remember("a token's value is read by that token and by later ones, so P is transposed here."),
        "Q": remember(
            "dV is right, so look at the softmax: a score changes all weights of its row, not only its own."
        ),
        "K": remember("dQ is right, and so is dS. A key belongs to a column of S, so dS is transposed here."),
    }.items():
        suspects = {"the scale 1/√D is missing in backward.": true[part] * 3**0.5}
        suspects |= {"the parts are not in the order Q, K, V.": true["K"]} if part == "Q" else {}
        expect_close(f"d{part}", got[part], true[part], likely, suspects=suspects, tolerance=1e-5)


def test_with_dropout_and_another_micro_batch_in_between():
    x = random("x").normal(size=(2, 4, 3 * 4))
    check_backward(nn.CausalAttention(2), x, {"dx": ""})
    likely = remember(
        "dropout: dV needs the dropped weights, dP passes through the same mask, and the softmax needs P itself."
    )
    check_backward(nn.CausalAttention(2, dropout=0.4), x, {"dx": likely})


def test_float32():
    check_keeps_float32(nn.CausalAttention(2, dropout=0.1), random("x").normal(size=(2, 4, 12)))

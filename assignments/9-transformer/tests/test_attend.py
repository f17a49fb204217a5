import numpy as np
from sequences import attended

from harness.checks import expect, expect_close, random, remember
from layers import TRAINING, output
from minitrain import nn
from minitrain.nn.attention import merge_heads, split_heads


def test_heads_are_consecutive_columns():
    x = random("x").normal(size=(2, 5, 12))
    heads = np.stack(np.split(x, 3, axis=2), axis=1)
    suspects = {"a reshape alone mixes tokens with heads; swap two axes too.": x.reshape(heads.shape)}
    expect_close(
        "split_heads",
        split_heads(x, 3),
        heads,
        remember("head h has consecutive columns."),
        suspects=suspects,
    )
    suspects = {"a reshape alone mixes tokens with heads; swap two axes first.": heads.reshape(x.shape)}
    expect_close(
        "merge_heads", merge_heads(heads), x, remember("it must undo split_heads."), suspects=suspects
    )


def test_values():
    x = random("x").normal(size=(2, 5, 3 * 12))
    for heads in (3, 1):
        suspects = {
            "tokens read from later ones: the mask is missing.": attended(x, heads, visible=lambda place: 5),
            "the scores are not divided by √D.": attended(x, heads, scale=1),
            "the scores are divided by √C. D is the width of one head.": attended(x, heads, scale=12**-0.5),
        }
        likely = remember(
            "a row's weights must sum to 1 over the token itself and those before it; x is [Q | K | V]."
        )
        y = output(nn.CausalAttention(heads), x)
        expect_close(f"y with {heads} head(s)", y, attended(x, heads), likely, suspects=suspects)


def test_dropout_falls_on_the_weights_in_training_only():
    layer, x = nn.CausalAttention(2, dropout=0.4), random("x").normal(size=(3, 5, 3 * 6))
    keep, plain = layer.keep(3, 5, TRAINING), attended(x, 2)
    suspects = {
        "nothing is dropped.": plain,
        "what is kept is not scaled up.": attended(x, 2, factors=keep),
    }
    want, likely = (
        attended(x, 2, factors=keep / 0.6),
        remember("`drop` goes between the softmax and the product with V."),
    )
    expect_close("y with dropout", output(layer, x), want, likely, suspects=suspects)
    expect_close(
        "y in evaluation",
        output(layer, x, nn.Context(training=False)),
        plain,
        remember("pass `context` to `keep`."),
    )


def test_float32_and_scores_that_would_overflow():
    x = random("x").normal(size=(2, 4, 12)).astype(np.float32)
    y = output(nn.CausalAttention(2), x)
    likely = "a float64 mask, or np.sqrt(D), which is a float64, widens the scores. D**0.5 does not."
    expect(y.dtype == np.float32, f"For float32 inputs, y is {y.dtype}.", likely)
    with np.errstate(all="ignore"):
        y = output(nn.CausalAttention(2), 30 * x)
    expect(np.isfinite(y).all(), "For large scores, y is not finite.", "exp overflowed.")

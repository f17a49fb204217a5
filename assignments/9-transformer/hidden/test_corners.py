import numpy as np
from sequences import attended, check_embedding

from harness.checks import expect_close, random, remember
from layers import check_backward, output, prepared
from minitrain import nn


def test_tokens_of_any_shape_and_integer_type():
    check_embedding(np.full((2, 5), 199, np.uint8), count=200)
    check_embedding(random("tokens").integers(3, size=6), count=3)


def test_one_token_one_example_and_heads_of_one_column():
    for shape, heads in [((2, 1, 12), 2), ((1, 3, 9), 3)]:
        x, likely = random("x").normal(size=shape), "an axis of length 1 was squeezed away."
        expect_close("y", output(nn.CausalAttention(heads), x), attended(x, heads), likely)
        check_backward(nn.CausalAttention(heads), x, {"dx": likely})


def test_the_mask_holds_against_any_score():
    x = random("x").normal(0, 1e6, (3, 5, 12))
    likely = "the mask is a large number, not −∞; or the row's maximum was taken before masking."
    with np.errstate(all="ignore"):
        expect_close("y for huge scores", output(nn.CausalAttention(2), x), attended(x, 2), likely)


def test_layernorm_on_a_constant_row_and_far_from_zero():
    layer = prepared(nn.LayerNorm(6, eps=0.01))
    check_backward(
        layer, np.ones((1, 2, 6)), {"dx": remember("with no variance, eps is all that is left of σ.")}
    )
    x = random("x").normal(size=(2, 3, 6))
    likely = "mean(x²) − mean(x)² cancels. Subtract the mean first."
    expect_close("y for x + 10⁸", output(layer, x + 1e8), output(layer, x), likely, tolerance=1e-6)

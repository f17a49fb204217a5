import numpy as np
from sequences import check_embedding, measured

from harness.checks import expect, expect_close, random, remember
from layers import TRAINING, check_backward, check_keeps_float32, output, prepared
from minitrain import nn


def test_tokens_with_repeats():
    check_embedding(random("tokens").integers(5, size=(3, 4)), count=7)


def test_a_large_table_in_float32_costs_only_the_rows_that_are_used():
    layer, tokens = nn.Embedding(50_000, 16), random("tokens").integers(50_000, size=(4, 50))
    layer.initialize(0, np.float32)

    def both_passes():
        y, cache = layer.forward(tokens, TRAINING)
        layer.backward(np.ones_like(y), cache)
        return y

    both_passes()
    y, _, peak = measured(both_passes)
    expect(y.dtype == np.float32, f"For a float32 table, y is {y.dtype}.")
    likely = "a one-hot matrix, or a temporary as large as the table. Touch only the rows that are used."
    expect(peak < 1e6, f"Both passes took {peak:,} bytes for a y of {y.nbytes:,}.", likely)


def test_positions_in_a_window_shorter_than_the_context():
    layer, x = prepared(nn.PositionEmbedding(6, 3)), random("x").normal(size=(2, 4, 3))
    want = np.stack([x[:, place] + layer.weight.data[place] for place in range(4)], axis=1)
    expect_close(
        "y", output(layer, x), want, remember("place l gets row l, counted from the start of the window.")
    )
    likely = {
        "weight": remember("every example used the same first L rows."),
        "dx": remember("a sum hands dy on as it is."),
    }
    check_backward(layer, x, likely)
    check_keeps_float32(nn.PositionEmbedding(6, 3), x)

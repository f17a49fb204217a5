"""Attention in tiles gives what plain attention gives, in memory that grows with the window and not its square."""

import tracemalloc

import numpy as np
import pytest

from minitrain import nn
from minitrain.nn import tiled_attention
from minitrain.nn.kernels import tiles

LAYERS = {
    "multi-head": lambda dropout: (nn.CausalAttention(2, dropout=dropout), 24),
    "grouped": lambda dropout: (nn.GroupedQueryAttention(4, 2, dropout=dropout), 32),
}


def both_passes(layer, x, context):
    y, cache = layer.forward(x, context)
    return y, layer.backward(np.cos(y), cache)


@pytest.fixture
def small_tiles(monkeypatch):
    def use():
        monkeypatch.setattr(tiled_attention, "LONGEST_PLAIN", 0)
        monkeypatch.setattr(tiles, "ROWS", 4)
        monkeypatch.setattr(tiles, "COLUMNS", 6)

    return use


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("length", [1, 3, 23])
def test_tiles_give_plain_attentions_results(kind, dropout, packed, length, small_tiles):
    rng = np.random.default_rng(length)
    (layer, width), documents = LAYERS[kind](dropout), (rng.random((3, length)) < 0.2).cumsum(axis=1) % 2
    layer.first_head = 4
    x = 3 * rng.standard_normal((3, length, width))
    context = nn.Context(seed=1, step=2, indices=np.array([7, 0, 3]), documents=documents if packed else None)
    plain = both_passes(layer, x, context)
    small_tiles()
    assert tiled_attention.is_tiled(layer.forward(x, context)[1][-1])
    for found, expected in zip(both_passes(layer, x, context), plain, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)


def test_a_long_prompt_goes_into_the_key_value_cache_in_tiles(small_tiles):
    layer, x = nn.GroupedQueryAttention(4, 2), np.random.default_rng(0).standard_normal((2, 20, 32))
    expected, cache = layer.forward(x, nn.Context(training=False))[0], nn.KVCache(20)
    small_tiles()
    for places in np.split(np.arange(20), [9]):
        y, _ = layer.forward(x[:, places], nn.Context(training=False, kv_cache=cache, places=places))
        np.testing.assert_allclose(y, expected[:, places], rtol=0, atol=1e-12)


def test_scores_that_are_far_apart_do_not_overflow(small_tiles):
    x = 100 * np.random.default_rng(0).standard_normal((1, 23, 24), np.float32)
    expected = nn.CausalAttention(2).forward(x, nn.Context())[0]
    small_tiles()
    np.testing.assert_allclose(nn.CausalAttention(2).forward(x, nn.Context())[0], expected, atol=1e-2)


def test_an_empty_batch_runs():
    y, dx = both_passes(nn.CausalAttention(2), np.zeros((0, 300, 24)), nn.Context())
    assert (y.shape, dx.shape) == ((0, 300, 8), (0, 300, 24))


def test_four_times_the_window_takes_at_most_four_and_a_half_times_the_memory():
    def peak(length):
        x = np.ones((1, length, 192), np.float32)
        tracemalloc.start()
        both_passes(nn.CausalAttention(2), x, nn.Context())
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(2048) < 4.5 * peak(512)

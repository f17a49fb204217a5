"""Llama's layers, and what both language models do with documents, a key-value cache and an empty batch."""

from functools import partial

import numpy as np
import pytest

from minitrain import models, nn
from minitrain.errors import UsageError
from minitrain.nn.rotary import frequencies

LLAMA = partial(models.llama, 11, layers=2, heads=4, kv_heads=2, width=16)
GPT = partial(models.gpt, 11, layers=2, heads=2, width=8, context=7)
TOKENS = np.random.default_rng(0).integers(11, size=(2, 7))
DOCUMENTS = np.array([[5, 5, 5, 1, 1, 5, 5], [0] * 7])
EVALUATION = nn.Context(training=False)


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape)


def started(model):
    """With weights so large that attention is far from uniform."""
    model.initialize(0, np.float64)
    for parameter in model.named_parameters().values():
        parameter.data += 0.3 * normal(*parameter.shape)
    return model


@pytest.mark.parametrize(
    ("layer", "features"),
    [
        (nn.RMSNorm(6), 6),
        (nn.SwiGLU(), 6),
        (nn.CausalAttention(2, dropout=0.3), 12),
        (nn.GroupedQueryAttention(6, 2, dropout=0.3), 40),
        (nn.GroupedQueryAttention(2, 2, theta=50, scaling=(8, 1, 4, 16)), 48),
    ],
)
@pytest.mark.parametrize("documents", [None, DOCUMENTS])
def test_gradients(layer, features, documents):
    nn.check_gradients(layer, normal(2, 7, features), context=nn.Context(documents=documents), samples=20)


def test_grouped_query_attention_against_complex_numbers():
    x = normal(1, 5, 2, 4, 6)  # Two groups of q q k v, six columns each.
    y, _ = nn.GroupedQueryAttention(4, 2, theta=100).forward(x.reshape(1, 5, -1), EVALUATION)
    turned = (x[0, ..., :3] + 1j * x[0, ..., 3:]) * np.exp(
        1j * np.arange(5)[:, None, None, None] * 100 ** -(np.arange(3) / 3)
    )
    for place, group, head in np.ndindex(5, 2, 2):
        weights = np.exp((turned[: place + 1, group, 2].conj() @ turned[place, group, head]).real / 6**0.5)
        expected = weights @ x[0, : place + 1, group, 3] / weights.sum()
        assert y.reshape(5, 2, 2, 6)[place, group, head] == pytest.approx(expected, abs=1e-12)


def test_scaling_slows_only_the_slow_pairs():
    ratios = frequencies(8, 10_000, (8, 1, 4, 128)) / frequencies(8, 10_000)
    blend = (12.8 / (2 * np.pi) - 1) / 3
    assert ratios == pytest.approx([1, blend + (1 - blend) / 8, 1 / 8, 1 / 8])


def test_some_groups_alone_give_the_bits_of_those_groups():
    whole, part = (nn.GroupedQueryAttention(6, 3, dropout=0.3) for _ in range(2))
    part.keep_groups(1, 2)
    x, dy = normal(2, 7, 48).astype(np.float32), normal(2, 7, 24).astype(np.float32)
    (y, cache), (part_y, part_cache) = whole.forward(x, nn.Context()), part.forward(x[..., 16:], nn.Context())
    assert y.dtype == np.float32
    assert np.array_equal(part_y, y[..., 8:])
    assert np.array_equal(part.backward(dy[..., 8:], part_cache), whole.backward(dy, cache)[..., 16:])


@pytest.mark.parametrize("build", [GPT, LLAMA])
def test_a_packed_document_gets_what_it_would_get_alone(build):
    model = started(build())
    packed, _ = model.forward(TOKENS, nn.Context(documents=DOCUMENTS))
    for row, part in [(0, slice(3)), (0, slice(3, 5)), (0, slice(5, 7)), (1, slice(7))]:
        alone, _ = model.forward(TOKENS[None, row, part], nn.Context())
        assert packed[row, part] == pytest.approx(alone[0], abs=1e-12)


@pytest.mark.parametrize("build", [GPT, LLAMA])
def test_the_key_value_cache_gives_the_logits_of_the_whole_window(build):
    model, cache = started(build()), nn.KVCache(7)
    whole, _ = model.forward(TOKENS, EVALUATION)
    for places in np.split(np.arange(7), [3, 4, 6]):
        new, _ = model.forward(TOKENS[:, places], nn.Context(training=False, kv_cache=cache, places=places))
        assert new == pytest.approx(whole[:, places], abs=1e-12)
    with pytest.raises(UsageError, match="holds 7 tokens"):
        model.forward(TOKENS[:, :1], nn.Context(training=False, kv_cache=cache))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "x"),
    [
        (GPT(dropout=0.1), TOKENS),
        (LLAMA(dropout=0.1, tied=False), TOKENS),
        (models.mlp((8, 8, 3), 4), normal(2, 8, 8, 3)),
        (models.flax_cnn((8, 8, 3), 4), normal(2, 8, 8, 3)),
        (models.xla_convnet((28, 28, 1), 4), normal(2, 28, 28, 1)),
        (models.resnet((8, 8, 3), 4), normal(2, 8, 8, 3)),
    ],
)
def test_an_empty_batch_has_no_outputs_and_no_gradient(model, x):
    model.initialize(0, np.float64)
    y, cache = model.forward(x[:0], nn.Context(documents=DOCUMENTS[:0]))
    assert y.shape == (0, *model.forward(x, nn.Context())[0].shape[1:])
    model.backward(y, cache)
    assert not any(parameter.grad.any() for parameter in model.named_parameters().values())


def test_the_shape_of_smollm2_has_its_number_of_parameters():
    shape = {"layers": 30, "heads": 9, "kv_heads": 3, "width": 576}
    for tied, head in [(True, 0), (False, 49_152 * 576)]:
        parameters = models.llama(49_152, **shape, ffn_width=1536, tied=tied).named_parameters().values()
        assert sum(parameter.size for parameter in parameters) == 134_515_008 + head


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"kv_heads": 3}, "3 does not divide 4"),
        ({"width": 12}, "must be even"),
        ({"ffn_width": 0}, "ffn_width"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(shape, message):
    with pytest.raises(UsageError, match=message):
        LLAMA(**shape)

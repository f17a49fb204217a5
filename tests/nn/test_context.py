"""The side data of a Context, and targets that do not count."""

import numpy as np
import pytest

from minitrain import nn
from minitrain.errors import UsageError

DOCUMENTS = np.array([[4, 4, 4, 1, 1, 4], [0, 0, 0, 0, 0, 0]])
PLACES = np.array([0, 1, 4, 5])


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def test_positions_restart_at_each_document():
    assert nn.Context().positions is None
    assert nn.Context(documents=DOCUMENTS).positions.tolist() == [[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 4, 5]]
    assert nn.Context(places=PLACES).positions.tolist() == [[0, 1, 4, 5]]


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.PositionEmbedding(6, 4)])
@pytest.mark.parametrize("documents", [None, DOCUMENTS])
def test_a_part_of_a_window_gets_its_part_of_the_output(layer, documents):
    x, positions = normal(2, 6, 4), nn.Context(documents=documents).positions
    context = nn.Context(
        places=PLACES, window=6, positions=None if documents is None else positions[:, PLACES]
    )
    layer.initialize(0, np.float64)
    whole, _ = layer.forward(x, nn.Context(documents=documents))
    assert np.array_equal(layer.forward(x[:, PLACES], context)[0], whole[:, PLACES])
    nn.check_gradients(layer, x[:, PLACES], context=context)


def test_a_share_of_the_features_gets_its_share_of_the_mask():
    x, layer = normal(2, 3, 12), nn.Dropout(0.5)
    whole, _ = layer.forward(x, nn.Context())
    layer.share = (1, 3)
    assert np.array_equal(layer.forward(x[..., 4:8], nn.Context())[0], whole[..., 4:8])


def test_targets_of_minus_100_are_left_out():
    logits, targets = normal(2, 3, 5), np.array([[1, -100, 4], [-100, -100, -100]])
    losses, gradient = nn.token_cross_entropy(logits, targets)
    assert losses == pytest.approx([nn.cross_entropy(logits[0, ::2], targets[0, ::2])[0].sum() / 3, 0])
    assert not gradient[targets == -100].any()
    nn.check_loss(nn.token_cross_entropy, logits, targets)
    with pytest.raises(UsageError, match="token -1 is outside"):
        nn.token_cross_entropy(logits, np.full((2, 3), -1))

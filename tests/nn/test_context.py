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


class Penalised(nn.Layer):
    """Adds the mean of x² to the loss."""

    def __init__(self, fault=None):
        self.fault = fault

    def forward(self, x, context):
        return x, (x, context.add_loss("penalty", (x**2).mean()))

    def backward(self, dy, cache):
        x, term = cache
        return (
            dy + {None: term.gradient, "ignores the gradient": 1, "forgets": 0}[self.fault] * 2 * x / x.size
        )


def test_each_use_adds_one_term_however_often_it_is_recomputed():
    layer, context, x = Penalised(), nn.Context(), normal(2, 3)
    model = nn.Sequential(nn.Recompute(layer), nn.ReLU(), nn.Recompute(nn.Recompute(layer)))
    model.backward(*model.forward(x, context))
    assert [term.value for term in context.loss_terms.values()] == [(x**2).mean(), (x.clip(0) ** 2).mean()]
    nn.check_gradients(model, x)


@pytest.mark.parametrize("fault", ["ignores the gradient", "forgets"])
def test_check_gradients_knows_a_term_of_the_loss(fault):
    with pytest.raises(AssertionError, match=r"layer 1: Penalised\.backward has the wrong gradient"):
        nn.check_gradients(nn.Sequential(nn.Linear(3, 3), Penalised(fault)), normal(2, 3))

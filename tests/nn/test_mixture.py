"""The mixture of experts by itself."""

import numpy as np
import pytest

from minitrain import nn
from minitrain.errors import UsageError

X = np.random.default_rng(0).standard_normal((2, 5, 4))


def mixture(expert=lambda: nn.Sequential(nn.Linear(4, 6), nn.SwiGLU(), nn.Linear(3, 4)), **options):
    layer = nn.MixtureOfExperts(4, [expert() for _ in range(5)], **options)
    layer.router.weight.init = nn.init.normal(1)
    return layer


@pytest.mark.parametrize("active", [1, 3])
def test_the_backward_pass_is_the_gradient_of_the_outputs_and_the_balance_term(active):
    nn.check_gradients(mixture(active=active, balance=0.7), X)


def test_each_token_gets_the_weighted_sum_of_its_likeliest_experts():
    layer, context = mixture(balance=1), nn.Context()
    layer.initialize(dtype=np.float64)
    y, _ = layer.forward(X, context)
    p = np.exp(X @ layer.router.weight.data)
    p /= p.sum(axis=-1, keepdims=True)
    is_chosen = p >= np.sort(p)[..., -2:-1]
    every = np.stack(
        [expert.forward(X, nn.Context())[0] for expert in layer.experts.layers.values()], axis=-1
    )
    np.testing.assert_allclose(y, (every * (p * is_chosen)[:, :, None]).sum(axis=-1), atol=1e-14)
    (term,) = context.loss_terms.values()
    assert term.value == pytest.approx(5 * (is_chosen.mean(axis=(0, 1)) / 2 * p.mean(axis=(0, 1))).sum())


def test_ties_go_to_the_first_experts_and_the_others_get_a_gradient_of_zero():
    layer = mixture(lambda: nn.Linear(4, 4))
    layer.initialize(dtype=np.float64)
    layer.router.weight.data[...] = 0
    layer.backward(*layer.forward(X, nn.Context()))
    assert [expert.weight.grad.any() for expert in layer.experts.layers.values()] == [1, 1, 0, 0, 0]


def test_dropout_inside_an_expert_is_refused():
    layer = mixture(lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)))
    layer.initialize()
    with pytest.raises(UsageError, match="inside an expert"):
        layer.forward(X, nn.Context())

"""The mean over the global batch: of examples, of the tokens that count, and of the terms that layers add."""

import numpy as np
import pytest

from minitrain import Engine, Settings, Trainer, models, nn, optim
from minitrain.errors import UsageError
from tests.ranks import on_ranks

RNG = np.random.default_rng(0)
WINDOWS = RNG.integers(0, 13, (11, 7))
TARGETS = np.where(RNG.random((11, 6)) < np.linspace(0, 1, 11)[:, None], -100, WINDOWS[:, 1:])
X, Y = RNG.standard_normal((7, 4)), RNG.integers(0, 3, 7)


def gpt():
    return models.gpt(13, layers=2, heads=2, width=8, context=6)


def masked(world, targets=TARGETS, **options):
    settings = Settings(batch_size=11, precision="fp64", shuffle=False, eval_batch_size=4, **options)
    text, gradients = (WINDOWS[:, :-1], targets), {}
    trainer = Trainer(gpt(), text, text, settings, loss=nn.token_cross_entropy, comm=world)
    evaluation = trainer.evaluate()
    record = trainer.step(lambda: gradients.update(trainer.gradients()))
    return record, evaluation, gradients


class Penalty(nn.Layer):
    """Adds the micro-batch's mean of Σ x² to the loss."""

    def forward(self, x, context):
        return x, (x, context.add_loss("squares", (x * x).sum() / len(x)))

    def backward(self, dy, cache):
        x, term = cache
        return dy + term.gradient * 2 * x / len(x)


def penalized():
    return nn.Sequential(nn.Linear(4, 4), Penalty(), nn.Linear(4, 3))


def with_term(world, **options):
    engine = Engine(penalized(), comm=world, **{"precision": "fp64"} | options)
    data = engine.mesh.data
    parts = [slice(start, start + 2) for start in range(2 * data.rank, 8, 2 * data.size)]
    return engine.accumulate([(X[part], Y[part]) for part in parts], nn.cross_entropy), engine.gradients()


def said(case):
    try:
        case()
    except UsageError as error:
        return str(error)


def everything(world):
    def uneven():
        Engine(penalized()).accumulate([(X, Y)] * (1 + world.rank), nn.cross_entropy)

    def other_examples():
        Engine(gpt(), tp_size=2).forward(WINDOWS[world.rank :: 2, :-1][:5], training=False)

    meshes = {"data": {}, "tensor": {"tp_size": 2}, "pipeline": {"pp_size": 2, "recompute": True}}
    return {
        "masked": [masked(world, micro_batch_size=2, **mesh) for mesh in meshes.values()],
        "none": masked(world, np.full_like(TARGETS, -100)),
        "terms": [with_term(world, **mesh) for mesh in meshes.values()],
        "fp16": with_term(world, precision="fp16", loss_scale=256),
        "uneven": said(uneven),
        "other examples": said(other_examples),
    }


@pytest.fixture
def out():
    return on_ranks(2, everything)[0]


def test_the_loss_is_the_mean_over_the_global_batchs_counted_tokens(out):
    model, counted = gpt(), TARGETS != -100
    model.initialize(dtype=np.float64)
    logits, cache = model.forward(WINDOWS[:, :-1], nn.Context())
    losses, dcounted = nn.cross_entropy(logits[counted], TARGETS[counted])
    dlogits = np.zeros_like(logits)
    dlogits[counted] = dcounted / counted.sum()
    model.backward(dlogits, cache)
    expected = {"loss": losses.mean(), "accuracy": (logits.argmax(-1) == TARGETS)[counted].mean()}
    assert expected["accuracy"] > 0
    for record, evaluation, gradients in out["masked"]:
        assert {name: record[name] for name in expected} == pytest.approx(expected, rel=1e-12)
        assert evaluation == pytest.approx(expected, rel=1e-12)
        for name, parameter in model.named_parameters().items():
            np.testing.assert_allclose(gradients[name], parameter.grad, atol=1e-13, rtol=0)


def test_a_batch_without_a_counted_token_is_harmless(out):
    record, evaluation, gradients = out["none"]
    assert record["loss"] == 0 and "skipped" not in record and np.isnan(evaluation["loss"])
    assert not any(gradient.any() for gradient in gradients.values())


def test_a_layers_term_is_logged_and_weighed_by_its_examples(out):
    first, _, last = (model := penalized()).layers.values()
    model.initialize(dtype=np.float64)
    hidden, _ = first.forward(X, nn.Context())
    losses, dlogits = nn.cross_entropy(last.forward(hidden, nn.Context())[0], Y)
    first.backward((last.backward(dlogits, hidden) + 2 * hidden) / 7, X)
    squares = (hidden**2).sum() / 7
    for (means, gradients), bound in [*((each, 1e-12) for each in out["terms"]), (out["fp16"], 5e-3)]:
        assert means == pytest.approx({"loss": losses.mean() + squares, "squares": squares}, rel=bound)
        np.testing.assert_allclose(gradients["0.weight"], first.weight.grad, atol=bound, rtol=0)


def test_a_term_needs_the_batch_size_in_a_loop_of_ones_own():
    engine = Engine(penalized(), precision="fp64")
    logits, cache = engine.forward(X)
    dlogits = nn.cross_entropy(logits, Y)[1]
    with pytest.raises(UsageError, match="mean_over=B"):
        engine.backward(dlogits / 7, cache)
    engine.backward(dlogits, cache, mean_over=7)
    expected = on_ranks(2, everything)[0]["terms"][0][1]
    np.testing.assert_allclose(engine.gradients()["0.weight"], expected["0.weight"], atol=1e-12, rtol=0)


def test_mistakes_between_ranks_are_named(out):
    assert "gave accumulate [1, 2] micro-batches" in out["uneven"]
    assert "passed different examples" in out["other examples"]


@pytest.mark.parametrize("stage", ["ddp", "zero3"])
def test_a_step_with_a_nan_input_is_skipped_in_fp32(stage):
    engine = Engine(nn.Linear(4, 3), optim.SGD(), stage=stage)
    before, x = engine.weights_sha256(), X.copy()
    x[2, 1] = np.nan
    logits, cache = engine.forward(x)
    engine.backward(nn.cross_entropy(logits, Y)[1] / 7, cache)
    assert engine.update(0.1) == {"skipped": True}
    assert engine.weights_sha256() == before

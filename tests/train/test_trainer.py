"""The Trainer as a library, on three ranks."""

import hashlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from minitrain import Settings, Trainer, nn
from minitrain.data import Dataset
from minitrain.errors import RunError
from minitrain.runs.checkpoint_file import CheckpointReader
from tests.ranks import on_ranks

RNG = np.random.default_rng(1)
# Five chunks: one rank idles in the last round.
X, LABELS = (
    RNG.standard_normal((431, 4)),
    RNG.integers(0, 3, 431),
)


def linear():
    return nn.Sequential(nn.Linear(4, 3))


def state_of(trainer):
    trainer.save(Path("state.h5"))
    trainer.comm.barrier()
    with closing(CheckpointReader(Path("state.h5"))) as reader:
        return b"".join(reader.read(name).tobytes() for name in reader.names())


def overflow_on_one_rank(world, stage):
    poisoned = False

    def loss(logits, labels):
        losses, gradient = nn.cross_entropy(logits, labels)
        return losses, gradient * (1e9 if poisoned and world.rank == 1 else 1)

    settings = Settings(
        stage=stage, precision="fp16", loss_scale=8, ema=0.9, batch_size=12, schedule="cosine"
    )
    trainer = Trainer(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm(3)), (X, LABELS), (), settings, loss=loss)
    trainer.step()
    before, poisoned = state_of(trainer), True
    skipped = trainer.step()
    unchanged, poisoned = state_of(trainer) == before, False
    return skipped, unchanged, trainer.step(), state_of(trainer) != before


def exercise(world):
    out = {"overflow": [overflow_on_one_rank(world, stage) for stage in ("ddp", "zero1", "zero2", "zero3")]}
    trainer = Trainer(linear(), (X, LABELS), (X, LABELS), Settings(precision="fp64", ema=0.75, lr=0.1))
    start = trainer.weights()
    trainer.step()
    with trainer.engine.averaged_weights():
        out["ema"] = start, trainer.weights()
    out["inference"] = trainer.weights(), trainer.evaluate(), trainer.predict(X), trainer.weights_sha256()

    records = [{"features": x, "class": label} for x, label in zip(X, LABELS, strict=True)]
    own = Trainer(
        linear(),
        records,
        records,
        Settings(precision="fp64", lr=0.1),
        collate=lambda batch: (
            np.array([r["features"] for r in batch]),
            np.array([r["class"] for r in batch]),
        ),
        metric=lambda outputs, targets: targets,
    )
    own.step()
    out["own"] = own.weights_sha256(), own.evaluate()["accuracy"]

    model = nn.Sequential(nn.BatchNorm(4, momentum=0.0, unbiased=False), nn.Linear(4, 3))
    normalised = Trainer(
        model, (X, LABELS), settings=Settings(batch_size=11, micro_batch_size=4, shuffle=False)
    )
    normalised.step()
    out["statistics"] = normalised.weights()

    diverging = Trainer(linear(), (X * np.nan, LABELS))
    try:
        for _ in range(20):
            diverging.step()
    except RunError as error:
        out["diverged"] = str(error)
    return out


@pytest.fixture(params=range(3))
def out(request):
    return on_ranks(3, exercise)[request.param]


def test_an_overflow_on_one_rank_skips_the_step_on_all_and_changes_nothing(out):
    for skipped, unchanged, after, moved in out["overflow"]:
        assert skipped["skipped"] and unchanged and moved
        assert "skipped" not in after
        assert (after["loss_scale"], after["lr"]) == (4, skipped["lr"])


def test_evaluation_counts_each_example_once_and_predictions_keep_their_order(out):
    weights, evaluation, predictions, _ = out["inference"]
    logits = X @ weights["0.weight"] + weights["0.bias"]
    np.testing.assert_allclose(predictions, logits)
    assert evaluation["accuracy"] == (logits.argmax(axis=1) == LABELS).sum() / len(X)
    assert evaluation["loss"] == pytest.approx(nn.cross_entropy(logits, LABELS)[0].mean(), rel=1e-12)


def test_the_hash_is_of_the_tensors_bytes_in_name_order(out):
    weights, _, _, found = out["inference"]
    assert found == hashlib.sha256(weights["0.bias"].tobytes() + weights["0.weight"].tobytes()).hexdigest()


def test_the_average_trails_the_weights(out):
    (start, average), weights = out["ema"], out["inference"][0]
    for name in weights:
        np.testing.assert_allclose(average[name], 0.75 * start[name] + 0.25 * weights[name])


def test_a_users_data_collate_and_metric(out):
    assert out["own"] == (out["inference"][3], pytest.approx(LABELS.mean()))


def test_running_statistics_are_the_example_weighted_mean_over_micro_batches(out):
    pieces = X[:4], X[4:8], X[8:11]
    variance = sum(len(piece) * piece.var(axis=0) for piece in pieces) / 11
    np.testing.assert_allclose(out["statistics"]["0.running_mean"], X[:11].mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(out["statistics"]["0.running_var"], variance, rtol=1e-5)


def test_a_loss_that_stays_non_finite_stops_the_run(out):
    assert "not been finite for 10 steps" in out["diverged"]


def test_bare_pixels_are_predicted_at_the_scale_of_training():
    pixels = Dataset(np.arange(48, dtype=np.uint8).reshape(12, 2, 2, 1), LABELS[:12])
    trainer = Trainer(nn.Sequential(nn.Flatten(), nn.Linear(4, 3)), pixels)
    assert np.array_equal(trainer.predict(pixels.images), trainer.predict(pixels))


def test_a_sequentials_own_backward_is_run():
    class Reversed(nn.Sequential):
        def backward(self, dy, cache):
            return super().backward(-dy, cache)

    def gradients(kind):
        trainer, found = Trainer(kind(nn.Linear(4, 3)), (X, LABELS)), []
        trainer.step(lambda: found.extend(trainer.gradients().values()))
        return np.concatenate([gradient.ravel() for gradient in found])

    assert np.array_equal(gradients(Reversed), -gradients(nn.Sequential))

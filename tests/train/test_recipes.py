"""Every recipe has one hash over all stages and rank counts."""

from itertools import product

import pytest

from minitrain.errors import UsageError
from minitrain.recipes.assembly import recipe_trainer
from minitrain.recipes.catalogue import recipe_settings
from tests.ranks import on_ranks

STAGES = ("ddp", "zero1", "zero2", "zero3")
CASES = {
    "mlp": {"batch_size": 60, "micro_batch_size": 5, "clip_norm": 1.0, "dropout": 0.2, "ema": 0.9},
    "flax-cnn": {"dropout": 0.3},
    "xla-convnet": {"optimizer": "nesterov", "schedule": "cosine"},
    "mlx-resnet": {},
    "haiku-resnet": {"arch": "resnet8", "loss_scale": 2.0**20, "steps": 5},  # Starts too high, so it skips.
}


def train_every_recipe(world):
    results = {}
    for (recipe, flags), stage in product(CASES.items(), STAGES):
        small = {
            "data": "mnist-sample",
            "batch_size": 7,
            "micro_batch_size": 2,
            "test_samples": 10,
            "steps": 2,
        }
        settings = recipe_settings(recipe, stage=stage, exact=True, bucket_size=40_000, **small | flags)
        trainer = recipe_trainer(settings, world)
        records = [trainer.step() for _ in range(settings.steps)]
        results[recipe, stage] = trainer.weights_sha256(), records, trainer.evaluate()
    return results


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("recipe", CASES)
def test_one_hash(recipe, ranks):
    expected = on_ranks(1, train_every_recipe)[0][recipe, "ddp"]
    for results, stage in product(on_ranks(ranks, train_every_recipe), STAGES):
        assert results[recipe, stage] == expected


def test_the_fp16_case_has_skipped_steps_and_real_ones():
    _, records, _ = on_ranks(1, train_every_recipe)[0]["haiku-resnet", "ddp"]
    assert records[0].get("skipped") and not records[-1].get("skipped")
    assert records[1]["loss_scale"] == 2.0**19
    assert records[1]["lr"] == records[0]["lr"]


def test_a_default_rate_follows_the_batch_and_a_given_one_does_not():
    assert recipe_settings("xla-convnet", batch_size=256).lr == 0.02
    assert recipe_settings("xla-convnet", batch_size=256, lr=0.05).lr == 0.05


@pytest.mark.parametrize("given", [{"arch": "resnet20"}, {"momentum": 0.9}])
def test_a_setting_without_effect_is_refused(given):
    with pytest.raises(UsageError, match=f"--{next(iter(given))}"):
        recipe_settings("mlp", **given)

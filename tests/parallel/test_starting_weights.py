"""Where an Engine's weights come from: `data`, another Engine, or a checkpoint that must be of the same model."""

import json
import os
import zlib

import h5py
import numpy as np
import pytest

from minitrain import Engine, Settings, Trainer, nn
from minitrain.errors import UsageError

RNG = np.random.default_rng(0)
DATA = RNG.standard_normal((8, 3, 4)), RNG.integers(0, 3, 8)


def attending(heads=4, activation=nn.GELU, dropout=0.0):
    layers = nn.Linear(4, 12), nn.CausalAttention(heads, dropout=dropout), activation(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Flatten(), nn.BatchNorm(12), nn.Linear(12, 3))


def trained(model, steps=1, **settings):
    trainer = Trainer(model, DATA, DATA, Settings(**settings))
    for _ in range(steps):
        trainer.step()
    return trainer


@pytest.mark.parametrize("options", [{"stage": "ddp"}, {"precision": "bf16"}, {"slices": 2}])
def test_values_in_data_are_the_start(options):
    model, weight, mean = attending(), RNG.standard_normal((4, 12)).astype(np.float32), np.arange(12)
    model.layers["0"].weight.data, model.layers["5"].running_mean.data[...] = weight, mean
    with pytest.raises(UsageError, match="needs a multiple"):
        Engine(model, pp_size=2)
    weights = Engine(model, **options).weights()
    assert np.array_equal(weights["0.weight"], weight) and np.array_equal(weights["5.running_mean"], mean)
    assert np.array_equal(weights["6.weight"], Engine(attending()).weights()["6.weight"])
    with pytest.raises(UsageError, match=r"trained or loaded this model's 0\.weight"):
        Engine(model).weights()


def test_data_that_is_set_too_late_is_refused_also_where_the_engine_runs_a_copy():
    model = attending()
    trainer = trained(model, slices=2)
    model.layers["0"].weight.data = np.ones((4, 12))
    with pytest.raises(UsageError, match=r"0\.weight was replaced after"):
        trainer.step()


def test_lora_takes_over_from_a_trainer_on_the_same_model():
    model = nn.Sequential(nn.Residual(nn.Linear(4, 4)), attending())
    first = trained(model)
    expected, second = first.evaluate(), trained(model, steps=0, lora_rank=2)
    second.load_weights(first.weights())
    assert second.evaluate() == expected
    with pytest.raises(UsageError, match="LoRA was added"):
        first.evaluate()


def test_data_that_does_not_fit_is_refused():
    for values, message in [
        (np.ones((12, 4)), r"its data is \(12, 4\)"),
        (np.full((4, 12), np.nan), "finite"),
    ]:
        model = attending()
        model.layers["0"].weight.data = values
        with pytest.raises(UsageError, match=message):
            Engine(model)


def test_what_a_check_or_an_unused_engine_leaves_in_data_is_no_start():
    model, expected = attending(), Engine(attending(), seed=1).weights_sha256()
    nn.check_gradients(model, DATA[0], samples=2)
    assert Engine(model, seed=1).weights_sha256() == expected
    unused = Engine(model, stage="ddp")
    Engine(model, stage="ddp", seed=2)
    unused.weights()
    assert Engine(model, seed=1).weights_sha256() == expected


@pytest.mark.parametrize("stage", ["ddp", "zero3"])
def test_a_model_that_another_engine_has_trained_is_refused_until_it_is_loaded_or_reset(stage):
    model = attending()
    first = trained(model, stage=stage)
    os.makedirs("run")
    second = trained(model, steps=0)
    for use in (
        second.evaluate,
        second.step,
        second.weights,
        lambda: second.save("a.h5"),
        lambda: second.fit("run"),
    ):
        with pytest.raises(UsageError, match="another Engine or Trainer has trained"):
            use()
    assert not os.listdir("run")
    second.load_weights(first.weights(), part="0")
    with pytest.raises(UsageError, match=r"model's 5\.weight"):
        second.evaluate()
    second.load_weights(first.weights())
    assert second.evaluate() == first.evaluate()
    model.reset_parameters()
    assert trained(model).weights_sha256() == first.weights_sha256()


def test_a_checkpoint_that_is_replaced_while_it_is_loaded_gives_one_snapshot():
    early, late = trained(attending()), trained(attending(), steps=3)
    early.save("state.h5")
    engine = Engine(attending())
    engine.load("state.h5", lambda state: late.save("state.h5"))
    assert (engine.position.step, engine.weights_sha256()) == (1, early.weights_sha256())


def rewrite_state(path, change):
    with h5py.File(path, "r+") as file:
        state = json.loads(file["state"][()].tobytes())
        change(state)
        del file["state"]
        file["state"] = np.frombuffer(text := json.dumps(state).encode(), np.uint8)
        file.attrs["state_checksum"] = zlib.crc32(text)


def test_a_checkpoint_loads_under_another_rule_for_the_running_variance():
    def engine(unbiased):
        return Engine(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm(4, unbiased=unbiased)), seed=int(unbiased))

    first, second = engine(True), engine(False)
    first.save("state.h5")
    second.load("state.h5")
    assert second.weights_sha256() == first.weights_sha256()


def test_a_checkpoint_knows_its_model():
    first = trained(attending())
    first.save("state.h5")
    for changes, message in [
        ({"heads": 2}, "1.heads is 4 there, but 2"),
        ({"activation": nn.ReLU}, "GELU there"),
    ]:
        with pytest.raises(UsageError, match=message):
            trained(attending(**changes), steps=0).load("state.h5")
        with pytest.raises(UsageError, match=message):
            trained(attending(**changes), init_from="state.h5")
    assert trained(attending(dropout=0.1), 0, init_from="state.h5").weights_sha256() == first.weights_sha256()

    rewrite_state("state.h5", lambda state: (state.pop("layer_settings"), state["settings"].update(heads=4)))
    assert trained(attending(), 0, init_from="state.h5").weights_sha256() == first.weights_sha256()
    with pytest.raises(UsageError, match="heads is 4 there, but 2"):
        trained(attending(heads=2), init_from="state.h5")


def test_a_checkpoint_loads_whatever_was_frozen_then_or_is_now():
    """Before version 0.2, a checkpoint had optimiser state for frozen weights too, and did not list them."""
    frozen = attending()
    frozen.layers["0"].freeze()
    with_state = trained(attending(), ema=0.5)
    with_state.save("old.h5")
    rewrite_state("old.h5", lambda state: (state.pop("layer_settings"), state.pop("frozen_parameters")))
    without = trained(frozen, steps=0, ema=0.5)
    without.load("old.h5")
    assert without.weights_sha256() == with_state.weights_sha256()

    without.save("new.h5")
    with h5py.File("new.h5") as file:
        assert "0.weight" not in {*file["optimizer/m"], *file["ema"]} and "6.weight" in file["optimizer/m"]
    with_state.load("new.h5")
    with with_state.engine.averaged_weights():
        assert np.array_equal(with_state.weights()["0.weight"], without.weights()["0.weight"])

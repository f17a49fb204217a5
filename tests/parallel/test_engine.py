"""A loop of one's own on the Engine, with models as people write them."""

import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from minitrain import Engine, Settings, Trainer, check_stages, nn, optim
from minitrain.data.batching import micro_batches
from minitrain.errors import UsageError
from tests.jobs import run_job
from tests.ranks import ROOT, on_ranks

STAGES = ("ddp", "zero1", "zero2", "zero3")
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((47, 7)), RNG.integers(0, 3, 47)


def normalised():
    return nn.Sequential(nn.Linear(7, 13), nn.BatchNorm(13), nn.ReLU(), nn.Dropout(0.2), nn.Linear(13, 3))


class Tied(nn.Chain):
    """A list of blocks. One is used twice, and the two ends share a weight but not a bias."""

    def __init__(self, width=7, blocks=3):
        self.first = nn.Linear(width, width)
        self.blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(blocks)]
        self.last = nn.Linear(width, width)
        self.last.weight = self.first.weight


class Twice(Tied):
    def links(self):
        return [self.first, *self.blocks, self.blocks[0], nn.Dropout(0.1), self.last]


def step(engine, batch, size=None, lr=0.05):
    comm = engine.comm
    for mine in micro_batches(batch, size or -(-len(batch) // comm.size), comm.rank, comm.size):
        logits, cache = engine.forward(X[mine])
        engine.backward(nn.cross_entropy(logits, Y[mine])[1] / len(batch), cache)
    return engine.update(lr)


def loop_and_trainer(world):
    """Batches of 16 are divided as the contract does; those of 23, 23 and 1 leave ranks with an empty array."""
    hashes, x = {}, X[..., None]  # Seven values per channel, so that BatchNorm can take one example.

    def model():
        layers = nn.Linear(1, 3), nn.BatchNorm(3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(21, 3)
        return nn.Sequential(*layers)

    for stage, precision, size in product(STAGES, ("fp32", "fp16"), (16, 23)):
        shared = {"stage": stage, "precision": precision, "bucket_size": 0, "clip_norm": 0.5}
        settings = Settings(lr=0.05, batch_size=size, micro_batch_size=3, drop_last=size == 16, **shared)
        trainer, engine = (
            Trainer(model(), (x, Y), (), settings),
            Engine(model(), optim.Adam(), **shared),
        )
        for number in range(1, 5):
            trainer.step()
            batch = trainer.batch(number)
            for mine in micro_batches(batch, 3, world.rank, world.size):
                logits, cache = engine.forward(x[mine], indices=mine)
                dlogits = nn.cross_entropy(logits, Y[mine])[1]
                if size == 16:
                    engine.backward(dlogits / len(batch), cache)
                else:
                    engine.backward(dlogits, cache, mean_over=len(batch))
            engine.update(lr=0.05)
        hashes[stage, precision, size] = (
            engine.weights_sha256(),
            trainer.weights_sha256(),
            engine.position.updates,
        )
    return hashes


def exact_runs(world):
    found = {}
    for stage, options in product(STAGES, ({}, {"overlap": True, "recompute": True})):
        for precision in ("fp32", "bf16"):
            common = {"stage": stage, "precision": precision, "exact": True, "bucket_size": 0, "l2": 0.01}
            engine = Engine(Twice(), clip_norm=0.1, ema=0.9, **common, **options)
            records = [step(engine, np.arange(start, start + 11), 2) for start in range(3)]
            found.setdefault(precision, set()).add((engine.weights_sha256(), str(records), engine.penalty()))
    return found


def states(world):
    out = {"check": check_stages(Twice(), X[:9], Y[:9])}
    engine = Engine(Tied(), bucket_size=0, precision="fp64", clip_norm=1e9)
    out["units"] = engine.units
    logits, cache = engine.forward(X[world.rank :: world.size])
    engine.backward(nn.cross_entropy(logits, Y[world.rank :: world.size])[1], cache)
    out["norm"] = np.sqrt(sum((g**2).sum() for g in engine.gradients().values())), engine.update(0.1)
    out["zeroed"] = not any(g.any() for g in engine.gradients().values())

    for name, model in {"tied": Twice, "normalised": normalised}.items():
        common = {"exact": True, "bucket_size": 0, "precision": "fp16", "ema": 0.5}
        unbroken, resumed = Engine(model(), **common), Engine(model(), stage="ddp", **common)
        step(unbroken, np.arange(10), 2)
        unbroken.save(f"{name}/state.h5", {"epoch": 7})
        notes = resumed.load(f"{name}/state.h5")
        for each in (unbroken, resumed):
            step(each, np.arange(10, 20), 2)
        out[name] = (
            notes["epoch"],
            resumed.position.step,
            resumed.weights_sha256() == unbroken.weights_sha256(),
        )

    trained = unbroken.weights()
    model = nn.Sequential(trunk=nn.Sequential(*list(normalised().layers.values())[:4]), head=nn.Linear(13, 3))
    model.layers["trunk"].freeze()
    tuned = Engine(model, bucket_size=0)
    tuned.load_weights({name: t for name, t in trained.items() if not name.startswith("4.")}, part="trunk")
    before = tuned.weights()
    step(tuned, np.arange(12))
    out["tuned"] = trained, before, tuned.weights()
    return out


def everything(world):
    return {"loop": loop_and_trainer(world), "exact": exact_runs(world), **states(world)}


@pytest.fixture
def out():
    return on_ranks(3, everything)[1]


def test_a_loop_gives_the_trainers_hash(out):
    assert len(out["loop"]) == 16
    for case, (ours, trainers, updates) in out["loop"].items():
        assert ours == trainers and updates > 0, case


def test_tied_weights_have_the_same_bits_at_every_stage_on_any_number_of_ranks(out):
    assert out["exact"] == on_ranks(1, exact_runs)[0]
    assert [len(outcomes) for outcomes in out["exact"].values()] == [1, 1]


def test_tied_weights_match_one_plain_process_and_count_once(out):
    assert list(out["check"]) == list(STAGES) and max(out["check"].values()) < 1e-12
    norm, record = out["norm"]
    assert record["gradient_norm"] == pytest.approx(norm, rel=1e-12)
    assert out["zeroed"]


def test_the_units_show_their_layers_and_this_ranks_slice(out):
    first, bias, block = out["units"][:3]
    assert (first.layers, first.parameters) == (("first",), ("first.weight",))
    assert (first.size, first.owned) == (51, slice(17, 34))
    assert bias.parameters == ("first.bias",)
    assert block.layers == ("blocks.0.0", "blocks.0.1")
    assert [unit.parameters for unit in out["units"][-2:]] == [("first.weight",), ("last.bias",)]


def test_a_checkpoint_goes_on_at_another_stage(out):
    assert out["tied"] == out["normalised"] == (7, 2, True)


def test_a_frozen_trunk_keeps_the_weights_and_statistics_that_were_loaded(out):
    trained, before, after = out["tuned"]
    assert trained["1.running_mean"].any()
    for name, tensor in after.items():
        if name.startswith("trunk."):
            assert np.array_equal(tensor, trained[name.removeprefix("trunk.")]), name
        else:
            assert not np.array_equal(tensor, before[name]), name


def peaks(world):
    def flat():
        layers = [layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.GELU())]
        return nn.Sequential(nn.Linear(64, 64), *layers, nn.Linear(64, 64))

    found = []
    for model in (flat(), nn.Sequential(Tied(64, 16))):
        data = np.random.default_rng(0).standard_normal((8, 64)), np.arange(8)
        summary = Trainer(model, data, settings=Settings(batch_size=8, bucket_size=0)).fit()
        found.append(max(memory["peak"] for memory in summary["memory_bytes"]))
    return found


def test_a_tied_nested_model_peaks_like_a_flat_untied_one():
    flat, tied = on_ranks(4, peaks)[0]
    print(f"flat {flat}, tied and nested {tied}")
    assert tied == pytest.approx(flat, rel=0.15)


def test_a_second_engine_on_the_same_model_leaves_the_first_unharmed():
    for stage in STAGES:
        model = normalised()
        alone, first = Engine(normalised(), stage=stage), Engine(model, stage=stage)
        for _ in range(2):
            step(alone, np.arange(9)), step(first, np.arange(9))
            model.reset_parameters()
            second = Engine(model, stage="ddp", precision="fp64", seed=1)
            step(second, np.arange(9))
            Engine(model, slices=13)
            with pytest.raises(UsageError, match="needs a multiple"):
                Engine(model, pp_size=2)
            nn.check_gradients(model.layers["1"], RNG.standard_normal((5, 13)))
        assert first.weights_sha256() == alone.weights_sha256() != second.weights_sha256()


def test_weights_that_do_not_fit_change_nothing():
    engine = Engine(normalised())
    weights, before = {name: t + 1 for name, t in engine.weights().items()}, engine.weights_sha256()
    for wrong, message in [
        ({"4.weight": np.zeros((3, 13))}, r"4.weight is \(13, 3\) in the model, but \(3, 13\)"),
        ({"5.weight": np.zeros(3)}, "no tensor 5.weight"),
        ({"4.bias": np.full(3, np.nan)}, "4.bias holds values that are not finite"),
    ]:
        with pytest.raises(UsageError, match=message):
            engine.load_weights(weights | wrong)
    assert engine.weights_sha256() == before
    with pytest.warns(UserWarning, match="lack 7 of the model's tensors"):
        engine.load_weights({"4.bias": weights["4.bias"]})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        engine.load_weights(weights, part="1")
    loaded = {name for name, tensor in engine.weights().items() if np.array_equal(tensor, weights[name])}
    assert loaded == {"4.bias", "1.weight", "1.bias", "1.running_mean", "1.running_var"}


def test_a_part_may_be_named_like_its_own_tensors():
    trunk, tuned = (
        Engine(normalised(), seed=1).weights(),
        Engine(nn.Sequential(normalised(), nn.Linear(3, 2))),
    )
    tuned.load_weights(trunk, part="0")
    assert all(np.array_equal(tuned.weights()[f"0.{name}"], tensor) for name, tensor in trunk.items())


def test_a_checkpoint_is_refused_where_it_would_be_wrong():
    engine = Engine(normalised(), ema=0.5)
    with pytest.raises(UsageError, match="inside averaged_weights"), engine.averaged_weights():
        engine.save("state.h5")
    with pytest.raises(UsageError, match="cannot be named 'position'"):
        engine.save("state.h5", {"position": 3})
    assert not Path("state.h5").exists()


def test_the_example_trains_saves_and_goes_on():
    lines = [run_job(ranks, [ROOT / "examples/own_loop.py"]).stdout.split() for ranks in (4, 2)]
    assert [line[1] for line in lines] == ["100:", "200:"]
    assert float(lines[1][-1]) > 0.9 and Path("runs/own_loop.h5").exists()

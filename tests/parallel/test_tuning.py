"""Frozen weights, LoRA, groups of parameters and Muon: against one plain process, and over stages and meshes."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest

from minitrain import Engine, Settings, Trainer, models, nn, optim
from minitrain.errors import UsageError
from minitrain.runs.stored_weights import CheckpointWeights
from tests.ranks import on_ranks

STAGES = ("ddp", "zero1", "zero2", "zero3")
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((12, 7)), RNG.integers(0, 3, 12)
TOKENS = RNG.integers(0, 21, (12, 7))
WINDOWS = TOKENS[:, :-1], TOKENS[:, 1:]


class Gain(nn.Layer):
    """Knows nothing of freezing."""

    def __init__(self, features):
        self.gain = nn.Parameter((features,), nn.init.uniform(2))

    def forward(self, x, context):
        return x * self.gain.data, x

    def backward(self, dy, cache):
        self.gain.grad += (dy * cache).sum(axis=0)
        return dy * self.gain.data


class ByRows(optim.Adam):
    """The natural first attempt at a rule for matrices, which declares nothing."""

    def update(self, weights, gradient, state, **step):
        if weights.ndim == 2:
            gradient = gradient / np.linalg.norm(gradient, axis=1, keepdims=True)
        super().update(weights, gradient, state, **step)


def partly_frozen():
    model = nn.Sequential(
        first=nn.Linear(7, 5),
        up=nn.Linear(5, 14),
        act=nn.GELU(),
        down=nn.Linear(14, 5),
        gain=Gain(5),
        mix=nn.Linear(5, 5),
        head=nn.Linear(5, 3),
    )
    model.layers["first"].freeze()
    model.layers["gain"].freeze()
    model.layers["down"].bias.frozen = True
    return model


def grouped():
    groups = (
        optim.Group("head", optim.SGD(), 3),
        optim.Group("*.bias", lr_scale=0.5),
        optim.Group("mix", ByRows()),
    )
    return optim.Grouped(optim.Muon(0.1), *groups)


def one_process(steps=3, lr=0.02):
    """Each parameter's optimiser and rate are written out by hand."""
    model, adamw, muon = partly_frozen(), optim.AdamW(0.1), optim.Muon(0.1)
    rules = {"up.weight": (muon, 1), "down.weight": (muon, 1), "mix.weight": (ByRows(), 1)}
    rules |= dict.fromkeys(["up.bias", "mix.bias"], (adamw, 0.5))
    rules |= dict.fromkeys(["head.weight", "head.bias"], (optim.SGD(), 3))
    model.initialize(0, np.float64)
    parameters = model.named_parameters()
    states = {name: {} for name in rules}
    for name, (rule, _) in rules.items():
        for array in rule.state_names:
            states[name][array] = np.zeros(parameters[name].shape)
    for count in range(1, steps + 1):
        logits, cache = model.forward(X, nn.Context())
        model.backward(nn.cross_entropy(logits, Y)[1] / len(X), cache)
        clip = 0.05 / np.sqrt(sum((parameters[name].grad ** 2).sum() for name in rules))
        assert clip < 1
        for name, (rule, scale) in rules.items():
            p = parameters[name]
            rule.update(p.data, p.grad * clip, states[name], lr=lr * scale, count=count, decay=True)
            p.grad[...] = 0
    return {name: parameter.data for name, parameter in parameters.items()}


def small_llama(width=8, layers=2, **more):
    return models.llama(21, layers=layers, heads=4, kv_heads=2, width=width, **more)


def tuned(model=None, steps=2, **settings):
    settings = {"batch_size": 12, "lr": 0.01, "bucket_size": 0} | settings
    trainer = Trainer(model or small_llama(), WINDOWS, (), Settings(**settings), loss=nn.token_cross_entropy)
    for _ in range(steps):
        trainer.step()
    return trainer


def exact_hashes(meshes):
    found = {}
    exact = {"exact": True, "micro_batch_size": 2, "slices": 2, "clip_norm": 0.1, "optimizer": "muon"}
    for kind in ({}, {"lora_rank": 2}, {"lora_rank": 2, "precision": "bf16"}):
        for mesh in meshes:
            found.setdefault(str(kind), set()).add(tuned(**exact, **kind, **mesh).weights_sha256())
    return found


def costs(world, **settings):
    """Bytes that this rank holds of each kind, and that it sends in a step."""
    trainer = tuned(small_llama(128, 1), steps=0, **settings)

    def sent():
        return sum(traffic.bytes_sent for traffic in trainer.comm.traffic.values())

    before = sent()
    trainer.step()
    return {
        kind: trainer.comm.meter.live[kind] for kind in ("parameters", "gradients", "optimizer")
    }, sent() - before


def cases(world):
    out = {"weights": [], "ranks": world.size}
    meshes = [{"stage": stage} for stage in STAGES]
    meshes += [{"stage": "zero3", "overlap": True, "recompute": True}, {"stage": "zero1", "tp_size": 2}]
    meshes += [{"stage": "zero3", "pp_size": 2}, {"stage": "ddp", "tp_size": 2, "pp_size": world.size // 2}]
    out["hashes"] = exact_hashes(meshes)
    for mesh, bucket_size in zip(meshes, (0, 10**6) * 4, strict=True):
        settings = Settings(
            batch_size=12, lr=0.02, precision="fp64", clip_norm=0.05, bucket_size=bucket_size, **mesh
        )
        trainer = Trainer(partly_frozen(), (X, Y), (), settings, optimizer=grouped())
        for _ in range(3):
            trainer.step()
        out["weights"].append(trainer.weights())
    for stage, rank in product(("ddp", "zero3"), (None, 4)):
        out[stage, rank] = costs(world, stage=stage, lora_rank=rank)
    out["muon"] = costs(world, stage="ddp", optimizer="muon")

    both = {
        "exact": True,
        "micro_batch_size": 2,
        "slices": 2,
        "optimizer": "muon",
        "lora_rank": 2,
        "ema": 0.5,
    }
    both |= {"precision": "fp16"}
    unbroken, resumed = tuned(tp_size=2, **both), tuned(steps=0, stage="ddp", pp_size=2, **both)
    unbroken.save("tuned.h5")
    resumed.load("tuned.h5")
    out["resumed"] = [(trainer.step(), trainer.weights_sha256()) for trainer in (unbroken, resumed)]
    return out


@pytest.fixture(params=[2, pytest.param(4, marks=pytest.mark.slow)])
def out(request):
    return on_ranks(request.param, cases)[-1]


def test_groups_muon_and_a_rule_for_matrices_match_one_process_on_every_mesh(out):
    expected = one_process()
    assert len(out["weights"]) == 8
    for weights, name in product(out["weights"], expected):
        np.testing.assert_allclose(weights[name], expected[name], rtol=0, atol=1e-11, err_msg=name)


def test_llama_with_lora_and_muon_has_one_hash_over_stages_and_meshes(out):
    assert out["hashes"] == exact_hashes([{"stage": "ddp"}])
    assert len(set.union(*out["hashes"].values())) == 3


def test_a_checkpoint_with_lora_and_muon_goes_on_on_another_mesh(out):
    assert out["resumed"][0] == out["resumed"][1]


def test_lora_holds_and_sends_a_small_part_of_what_full_tuning_does(out):
    (full, full_sent), (lora, lora_sent) = out["ddp", None], out["ddp", 4]
    print(f"state {sum(lora.values()) / sum(full.values()):.3f}, sent {lora_sent / full_sent:.3f}")
    assert sum(lora.values()) <= 0.3 * sum(full.values()) and 0 < lora_sent < 0.05 * full_sent
    adapters = sum(
        p.size for p in nn.add_lora(small_llama(128, 1), 4).named_parameters().values() if not p.frozen
    )
    assert (lora["gradients"], lora["optimizer"]) == (4 * adapters, 8 * adapters)
    assert out["zero3", 4][0] == {kind: size / out["ranks"] for kind, size in lora.items()}


def test_muon_keeps_one_array_for_a_hidden_matrix_and_sends_no_more_under_ddp(out):
    (adam, adam_sent), (muon, muon_sent) = out["ddp", None], out["muon"]
    hidden = sum(
        p.size for n, p in small_llama(128, 1).named_parameters().items() if "block" in n and "norm" not in n
    )
    assert (adam["optimizer"] - muon["optimizer"], muon_sent) == (4 * hidden, adam_sent)


def test_frozen_weights_stay_unrounded_and_the_first_ones_run_no_backward_pass():
    class Unreached(Gain):
        def backward(self, dy, cache):
            raise AssertionError

    model = nn.Sequential(Unreached(7), partly_frozen())
    model.layers["0"].freeze()
    start = Engine(model).weights()
    trainer = Trainer(model, (X, Y), (), Settings(precision="bf16"))
    trainer.step()
    for name, tensor in trainer.weights().items():
        assert np.array_equal(tensor, start[name]) == model.named_parameters()[name].frozen, name


def test_what_could_not_train_as_asked_is_refused():
    frozen = partly_frozen()
    frozen.freeze()
    with pytest.raises(UsageError, match="nothing to train"):
        Engine(frozen)
    for pattern in ("haed", "first"):
        with pytest.raises(UsageError, match=f"group '{pattern}' is empty"):
            Engine(partly_frozen(), optim.Grouped(optim.Adam(), optim.Group(pattern, lr_scale=2)))
    with pytest.raises(UsageError, match="has none"):
        nn.add_lora(Gain(3), 2)
    with pytest.raises(UsageError, match="already has LoRA"):
        nn.add_lora(nn.add_lora(partly_frozen(), 2), 3)
    Engine(partly_frozen(), grouped()).save("groups.h5")
    other = grouped()
    other.groups = optim.Group("head", optim.SGD(), 4), *other.groups[1:]
    with pytest.raises(UsageError, match="optimiser cannot change"):
        Engine(partly_frozen(), other).load("groups.h5")


def test_lora_is_split_along_with_its_base():
    split = Engine(nn.add_lora(small_llama(layers=1), 2), slices=2).placement["split"]
    layers = {
        "attention.branch.qkv": "b",
        "attention.branch.out": "a",
        "mlp.branch.up": "b",
        "mlp.branch.down": "a",
    }
    expected = {
        f"block1.{layer}.{n}" for layer, half in layers.items() for n in ("weight", f"lora_{half}.weight")
    }
    assert set(split) == expected | {"tokens.weight"}


def test_muon_leaves_embeddings_heads_and_norms_to_adamw():
    for model in (
        small_llama(),
        small_llama(tied=False),
        models.gpt(21, layers=1, heads=2, width=8, context=6),
    ):
        for name, rule in optim.Muon().rules(model).items():
            is_hidden = name.startswith("block") and len(model.named_parameters()[name].shape) == 2
            assert type(rule.optimizer) is (optim.Muon if is_hidden else optim.AdamW), name


def test_lora_reaches_layers_wherever_they_are_held_and_has_the_right_gradients():
    class Model(nn.Chain):
        def __init__(self):
            self.first, self.twice = nn.Linear(7, 7), nn.Linear(7, 7)
            self.others = {"pair": (nn.Residual(self.twice), [nn.Linear(7, 7)]), "tied": nn.Linear(7, 7)}
            self.others["tied"].weight = self.first.weight

    plain, model = set(Model().named_parameters()), nn.add_lora(Model(), 2, alpha=3)
    adapters = {f"{layer}.lora_{half}.weight" for layer in ("twice", "others.pair.1.0") for half in "ab"}
    assert set(model.named_parameters()) == plain | adapters
    assert set(nn.check_gradients(model, X)) >= adapters
    assert {name for name, parameter in model.named_parameters().items() if not parameter.frozen} == adapters


def test_lora_starts_as_the_plain_model_and_merges_back_into_it():
    def logits(weights):
        plain = Engine(small_llama(), precision="fp64")
        plain.load_weights(weights)
        return plain.forward(WINDOWS[0], training=False)[0]

    base = tuned(precision="fp64")
    base.save("base.h5")
    trainer = tuned(steps=0, precision="fp64", lora_rank=2, init_from="base.h5", ema=0.5)
    assert np.array_equal(trainer.predict(WINDOWS[0]), logits(base.weights()))
    trainer.step(), trainer.step()
    trainer.save("lora.h5")
    expected = trainer.predict(WINDOWS[0])
    assert np.abs(expected - logits(base.weights())).max() > 1e-4
    for merged in (nn.merge_lora(trainer.model, trainer.weights()), CheckpointWeights(Path("lora.h5"))):
        np.testing.assert_allclose(logits(merged), expected, rtol=0, atol=1e-13)
    with trainer.engine.averaged_weights():
        expected = trainer.predict(WINDOWS[0])
    np.testing.assert_allclose(
        logits(CheckpointWeights(Path("lora.h5"), ema=True)), expected, rtol=0, atol=1e-13
    )


def test_lora_adapts_experts_too():
    weights = tuned(small_llama(layers=1, experts=2), lora_rank=2).weights()
    learned = [tensor.any() for name, tensor in weights.items() if "experts" in name and "lora_b" in name]
    assert learned == [True] * 4

"""Context parallelism against one process: to the bit if exact, and else against plain attention in fp64."""

import warnings
from functools import cache

import numpy as np
import pytest

from minitrain import Communicator, Engine, Settings, Trainer, models, nn
from minitrain.engine.token_blocks import given_whole_window
from minitrain.errors import UsageError
from minitrain.nn.lora import add_lora
from minitrain.parallel.context import zigzag
from tests.ranks import on_ranks

VOCABULARY, WINDOW = 13, 24


class Rows:
    """Packed documents, a third of whose targets do not count."""

    def __init__(self, count=14, window=WINDOW):
        rng = np.random.default_rng(0)
        tokens = rng.integers(0, VOCABULARY, (count, window + 1))
        self.x, self.targets = (
            tokens[:, :-1],
            np.where(rng.random((count, window)) < 0.3, -100, tokens[:, 1:]),
        )
        self.ids = (rng.random((count, window)) < 0.12).cumsum(axis=1)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.targets[index]

    def documents(self, indices):
        return self.ids[indices]


class RunningMean(nn.Linear):
    """Mixes tokens, though its parent does not, and adds a term to the loss."""

    def forward(self, x, context):
        counts = np.arange(1, x.shape[1] + 1, dtype=x.dtype)[:, None]
        y, cache = super().forward(x.cumsum(axis=1) / counts, context)
        return y, (cache, counts, y, context.add_loss("whole", np.mean(y**2)))

    def backward(self, dy, cache):
        cache, counts, y, term = cache
        dx = super().backward(dy + term.gradient * 2 * y / y.size, cache) / counts
        return dx[:, ::-1].cumsum(axis=1)[:, ::-1]


class Scale(nn.Layer):
    is_tokenwise = True

    def __init__(self):
        self.gain = nn.Parameter((16,), nn.init.constant(1))

    def forward(self, x, context):
        return x * self.gain.data, (x, context.add_loss("per block", np.mean(x**2)))

    def backward(self, dy, cache):
        x, term = cache
        self.gain.grad += (dy * x).sum(axis=(0, 1))
        return dy * self.gain.data + term.gradient * 2 * x / x.size


class Block(nn.Layer):
    """Its own code treats each token alone, and attention is among its parts."""

    is_tokenwise = True

    def __init__(self):
        self.parts = [nn.Linear(16, 48), nn.CausalAttention(2, dropout=0.1), nn.Dropout(0.1)]

    def forward(self, x, context):
        y, cache = nn.Sequential(*self.parts).forward(x, context)
        return x + y, cache

    def backward(self, dy, cache):
        return dy + nn.Sequential(*self.parts).backward(dy, cache)


def own_model():
    """One unit, in which the embedding, a Dropout and `scale` are each used twice."""
    tokens, scale, dropout = nn.Embedding(VOCABULARY, 16), Scale(), nn.Dropout(0.1)
    mixer = nn.Residual(RunningMean(16, 16))
    return nn.Sequential(tokens, dropout, scale, Block(), mixer, dropout, scale, nn.Unembedding(tokens))


MODELS = {
    "gpt": lambda: models.gpt(VOCABULARY, layers=2, heads=2, width=16, context=WINDOW, dropout=0.1),
    "llama": lambda: models.llama(VOCABULARY, layers=2, heads=4, kv_heads=2, width=16, dropout=0.1),
    "own": own_model,
}
# An epoch's batches are 5, 5 and 4 windows: a short last micro-batch, and a replica that is left without one.
EXACT = {"exact": True, "context_blocks": 4, "slices": 2, "clip_norm": 0.1}
KINDS = {
    "fp32": EXACT,
    "bf16": EXACT | {"precision": "bf16", "recompute": True, "overlap": True},
    "thirds": EXACT | {"context_blocks": 3, "precision": "fp16"},
    "fp64": {"precision": "fp64", "optimizer": "sgd", "clip_norm": 0.1},
}
# The ranks, the mesh, and the models and kinds of training that are tried on it.
MESHES = {
    "cp 2": (2, {"cp_size": 2, "stage": "ddp"}, ["llama fp32", "own bf16", "gpt fp64"]),
    "cp 3": (3, {"cp_size": 3, "stage": "zero2"}, ["gpt thirds", "own fp64"]),
    "cp 4": (4, {"cp_size": 4, "stage": "zero3"}, ["llama fp32", "own bf16", "llama fp64"]),
    "dp 2, cp 2": (4, {"cp_size": 2, "stage": "zero1"}, ["llama fp32", "own bf16", "gpt fp64"]),
    "tp 2, cp 2": (4, {"cp_size": 2, "tp_size": 2, "stage": "zero2"}, ["gpt bf16", "llama fp64"]),
    "pp 2, cp 2": (4, {"cp_size": 2, "pp_size": 2, "stage": "zero3"}, ["gpt bf16", "llama fp64"]),
}


def make_trainer(name, kind, comm, **mesh):
    settings = Settings(batch_size=5, micro_batch_size=2, eval_batch_size=4, lr=0.02, **KINDS[kind], **mesh)
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "layer .*RunningMean. may mix tokens|no layer of this model can be cut"
        )
        return Trainer(MODELS[name](), Rows(), Rows(5), settings, loss=nn.token_cross_entropy, comm=comm)


def train(name, kind, comm, **mesh):
    trainer = make_trainer(name, kind, comm, **mesh)
    outcome = {"records": [trainer.step() for _ in range(3)], "evaluation": trainer.evaluate()}
    outcome["outputs"] = trainer.predict(Rows(3).x)
    return outcome | {"weights": trainer.weights(), "hash": trainer.weights_sha256()}


def own_loop(world):
    """A loop and a loss that know nothing of the ring get the whole window's outputs."""
    rows, engine = Rows(2), Engine(MODELS["gpt"](), comm=world, precision="fp64", cp_size=world.size)
    y, cache = engine.forward(rows.x, documents=rows.ids)
    engine.backward(np.sin(y.cumsum(axis=1)), cache)
    return engine.gradients() | {"outputs": y}


def costs(world):
    """Of a Llama with 2 layers and 2 key-value heads of 8 columns, on 2 windows of 512 tokens."""
    model, x = models.llama(VOCABULARY, layers=2, heads=4, kv_heads=2, width=32), Rows(2, 512).x
    engine = Engine(model, comm=world, cp_size=world.size, stage="zero3")
    engine.mesh.context.traffic.clear()
    world.meter.counts_activations = True
    world.meter.reset_peak()
    y, cache = engine.forward(x)
    engine.backward(y, cache)
    world.meter.counts_activations = False
    return {
        "activations": world.meter.peak_activations,
        "ring": engine.mesh.context.traffic["shift"].bytes_sent,
    }


def on_meshes(world):
    found = {"own loop": own_loop(world), "costs": costs(world)} if world.size == 4 else {}
    for mesh, (ranks, options, trainings) in MESHES.items():
        for name, kind in map(str.split, trainings) if ranks == world.size else ():
            found[mesh, name, kind] = train(name, kind, world, **options)
    return found


def cases(*kinds):
    for mesh, (ranks, _, trainings) in MESHES.items():
        for name, kind in map(str.split, trainings):
            if kind in kinds:
                yield pytest.param(mesh, name, kind, marks=[pytest.mark.slow] * (ranks > 2))


@cache
def on_one_process(name, kind):
    return train(name, kind, Communicator())


def compared(mesh, name, kind):
    """Each rank's outcome, beside that of one process."""
    alone = on_one_process(name, kind)
    return [(found[mesh, name, kind], alone) for found in on_ranks(MESHES[mesh][0], on_meshes)]


@pytest.mark.parametrize(("mesh", "name", "kind"), list(cases("fp32", "bf16", "thirds")))
def test_an_exact_run_has_one_hash_and_one_curve_on_any_mesh(mesh, name, kind):
    for found, alone in compared(mesh, name, kind):
        for key in ("records", "hash", "evaluation"):
            assert found[key] == alone[key], key
        assert np.array_equal(found["outputs"], alone["outputs"])
        assert any(r["gradient_norm"] > 0.1 and "skipped" not in r for r in found["records"])


@pytest.mark.parametrize(("mesh", "name", "kind"), list(cases("fp64")))
def test_any_mesh_matches_plain_attention_on_one_process_in_fp64(mesh, name, kind):
    for found, alone in compared(mesh, name, kind):
        for ours, theirs in zip(found["records"], alone["records"], strict=True):
            assert ours == pytest.approx(theirs, rel=1e-10, abs=0)
        assert found["evaluation"] == pytest.approx(alone["evaluation"], rel=1e-10, abs=0)
        np.testing.assert_allclose(found["outputs"], alone["outputs"], rtol=0, atol=1e-10)
        for key, tensor in alone["weights"].items():
            np.testing.assert_allclose(found["weights"][key], tensor, rtol=0, atol=1e-10, err_msg=key)


def test_blocks_on_one_rank_match_the_whole_window():
    whole, in_blocks = on_one_process("own", "fp64"), train("own", "fp64", Communicator(), context_blocks=4)
    assert in_blocks["records"][-1] == pytest.approx(whole["records"][-1], rel=1e-10, abs=0)
    np.testing.assert_allclose(in_blocks["outputs"], whole["outputs"], rtol=0, atol=1e-10)


@pytest.mark.slow
def test_a_loop_of_ones_own_sees_whole_windows():
    alone = own_loop(Communicator())
    for found in on_ranks(4, on_meshes):
        for name, expected in alone.items():
            np.testing.assert_allclose(found["own loop"][name], expected, rtol=0, atol=1e-10, err_msg=name)


@pytest.mark.slow
def test_four_ranks_keep_a_quarter_of_the_activations_and_send_what_the_formula_says():
    alone = costs(Communicator())
    keys_and_values = 2 * 2 * 512 * 2 * 8 * 4  # Bytes in one layer.
    for found in on_ranks(4, on_meshes):
        assert found["costs"]["activations"] == pytest.approx(alone["activations"] / 4, rel=0.15)
        assert found["costs"]["ring"] == 2 * keys_and_values * (3 * 4 - 2) / 4
    assert alone["ring"] == 0


def test_only_layers_that_may_mix_tokens_get_the_whole_window():
    llama = add_lora(models.llama(VOCABULARY, layers=1, width=16, experts=2, dropout=0.1), 2)
    assert list(given_whole_window(llama)) == list(given_whole_window(MODELS["gpt"]())) == []
    assert list(given_whole_window(own_model())) == ["(RunningMean)"]


def test_zigzag_blocks_have_equal_work():
    assert zigzag(8, 2).tolist() == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert len(set(zigzag(48, 6).sum(axis=1))) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cp_size": 2}, "needs a multiple of 2 ranks from mpirun. On 1 rank.s., --cp-size can be 1$"),
        ({"cp_size": 2, "exact": True}, "--exact with --cp-size needs --context-blocks"),
        ({"cp_size": 3, "context_blocks": 4}, "must divide it: it can be 1, 2, 4, not 3"),
        ({"cp_size": 3, "context_blocks": 6, "exact": True}, "power of two.*it can be 1, 2, 6, not 3"),
        ({"context_blocks": 5}, "24 tokens does not divide into 5.*can be 1, 2, 3, 4, 6, 12$"),
        ({"context_blocks": 0}, "context_blocks must be"),
    ],
)
def test_what_does_not_fit_is_refused_with_what_does(options, message):
    with pytest.raises(UsageError, match=message):
        Engine(MODELS["gpt"](), **options).forward(Rows(1).x)


def test_a_model_without_windows_is_refused():
    with pytest.raises(UsageError, match="no embedding and no attention"):
        Engine(models.mlp((4, 4, 1), 3), context_blocks=2)
    classifier = nn.Sequential(nn.Embedding(VOCABULARY, 2), nn.Flatten(), nn.Linear(2 * WINDOW, WINDOW))
    with pytest.raises(UsageError, match=r"but layer 1 \(Flatten\) gave \(1, 48\)"):
        Engine(classifier, context_blocks=2).forward(Rows(1).x)


def test_attention_that_a_layer_hides_is_refused():
    class Hiding(nn.Layer):
        is_tokenwise = True

        def forward(self, x, context):
            return nn.CausalAttention(1).forward(x, context)

    with pytest.raises(UsageError, match="given 12 of this context rank's 24 tokens"):
        Engine(nn.Sequential(nn.Embedding(VOCABULARY, 6), Hiding()), context_blocks=2).forward(Rows(1).x)

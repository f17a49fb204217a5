"""A mistake in a user's layer, loop or set-up is an error or a warning that names it, or does no harm."""

import warnings

import numpy as np
import pytest

from minitrain import Engine, Settings, Trainer, check_stages, nn, optim
from minitrain.errors import UsageError
from tests.jobs import run_program
from tests.ranks import on_ranks

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((12, 4)), RNG.integers(0, 3, 12)


class Gain(nn.Layer):
    def __init__(self, slip=None):
        self.slip = slip
        self.gain = nn.Parameter((4,), nn.init.constant(0.5))

    def forward(self, x, context):
        if self.slip == "no cache":
            return x * self.gain.data
        kept = x.copy()
        if self.slip == "changes its arguments":
            x *= self.gain.data
            return x, kept
        return x * self.gain.data, kept

    def backward(self, dy, cache):
        gradient = (dy * cache).sum(axis=0)
        if self.slip == "rebinds":
            self.gain.grad = self.gain.grad + gradient
        elif self.slip == "overwrites":
            self.gain.grad[...] = gradient
        else:
            self.gain.grad += gradient
        if self.slip == "changes its arguments":
            dy *= self.gain.data
            return dy
        return None if self.slip == "no return" else dy * self.gain.data


class Lookup(nn.Layer):
    def __init__(self):
        self.table = nn.Parameter((1003, 3), lambda rng, shape: np.arange(3009).reshape(shape) % 7)

    def forward(self, x, context):
        return self.table.data[x[:, 0]], x

    def backward(self, dy, cache):
        np.add.at(self.table.grad, cache[:, 0], dy)


def around(layer):
    return nn.Sequential(a=nn.Linear(4, 4), slip=layer, b=nn.Linear(4, 3))


def train(model, x=X, **options):
    engine = Engine(model, bucket_size=0, **options)
    logits, cache = engine.forward(x)
    engine.backward(nn.cross_entropy(logits, Y[: len(x)])[1], cache)
    engine.update(0.1)
    return engine


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ("no return", "layer slip: Gain.backward returned nothing"),
        ("no cache", r"layer slip: Gain\.forward .* must return the pair \(y, cache\)"),
        ("rebinds", "replaced the grad of slip.gain"),
    ],
)
def test_a_broken_rule_names_the_layer(slip, message, precision):
    with pytest.raises(UsageError, match=message):
        train(around(Gain(slip)), precision=precision)


def test_no_dx_is_needed_of_the_first_layer():
    first, right = (train(nn.Sequential(Gain(slip), nn.Linear(4, 3))) for slip in ("no return", None))
    recomputed = train(nn.Sequential(nn.Recompute(Gain("no return")), nn.Linear(4, 3)))
    assert first.weights_sha256() == right.weights_sha256() == recomputed.weights_sha256()


def test_a_layer_in_a_chain_cannot_harm_the_cache_before_it():
    class Both(nn.Chain):
        def __init__(self, slip):
            self.layers = [nn.LogSoftmax(), Gain(slip)]

    careless, right = (train(around(nn.Residual(Both(slip)))) for slip in ("changes its arguments", None))
    assert careless.weights_sha256() == right.weights_sha256()


def test_freezing_is_noticed_though_the_engine_works_on_a_copy():
    engine = Engine(model := around(nn.ReLU()), slices=2)
    model.freeze()
    engine.backward(*engine.forward(X))
    with pytest.raises(UsageError, match="frozen or thawed"):
        engine.update(0.1)


def test_a_rank_that_alone_would_skip_a_step_ends_the_job():
    program = """import numpy as np
from minitrain import Engine, nn
engine = Engine(nn.Linear(2, 2), stage="ddp")
for step in range(3):
    engine.backward(*engine.forward(np.full((1, 2), engine.comm.rank)))
    engine.update(0.1, loss=np.nan if step == 2 and engine.comm.rank else 1.0)
"""
    job = run_program(2, program)
    assert job.returncode == 1 and "program.py:6" in job.stderr


def test_a_layer_that_changes_its_arguments_cannot_harm_the_shortcut():
    careless, right = (train(around(nn.Residual(Gain(slip)))) for slip in ("changes its arguments", None))
    assert careless.weights_sha256() == right.weights_sha256()


@pytest.mark.parametrize("dtype", [np.int64, np.uint16])
def test_tokens_reach_an_embedding_unchanged(dtype):
    tokens = np.array([[[1001]], [[1002]]], dtype)
    engine = train(nn.Sequential(nn.Flatten(), Lookup()), tokens, precision="bf16")
    moved = (engine.weights()["1.table"] != np.arange(3009).reshape(1003, 3) % 7).any(axis=1)
    assert np.flatnonzero(moved).tolist() == [1001, 1002]


def test_what_a_layer_keeps_on_itself_must_last_until_its_backward():
    class Stateful(nn.Layer):
        def forward(self, x, context):
            self.y = np.tanh(x)
            return self.y, None

        def backward(self, dy, cache):
            return dy * (1 - self.y**2)

    once = Stateful()
    assert train(around(once), recompute=True).position.updates == 1
    with pytest.raises(UsageError, match=r"slip\.0: Stateful\.forward sets self\.y"):
        train(around(nn.Sequential(once, nn.Linear(4, 4), once)))


def test_a_loss_may_change_the_outputs():
    def gradients(overwrite):
        engine = Engine(nn.Sequential(nn.Linear(4, 3), nn.LogSoftmax()))
        outputs, cache = engine.forward(X)
        outputs *= not overwrite
        engine.backward(np.ones_like(outputs), cache)
        return engine.gradients()["0.weight"]

    assert np.array_equal(gradients(True), gradients(False))


class Momentum(optim.Optimizer):
    state_names = ("velocity",)

    def __init__(self, slip):
        self.slip = slip
        self.elementwise = slip == "norm"

    def update(self, weights, gradient, state, *, lr, count, decay):
        if self.slip == "state":
            state["velocity"] = 0.9 * state["velocity"] + gradient
        elif self.slip == "returns":
            return weights - lr * gradient
        elif self.slip == "norm":
            weights -= lr * gradient / np.linalg.norm(gradient)


def test_an_optimisers_slips_are_named():
    for slip, message in {
        "state": r"a new array for state\['velocity'\]",
        "returns": "for the weights",
        "norm": "not elementwise",
    }.items():
        with pytest.raises(UsageError, match=message):
            Engine(around(Gain()), Momentum(slip))
    with pytest.warns(UserWarning, match="leaves the weights as they are"):
        Engine(around(Gain()), Momentum("idle"))


def test_one_batchnorm_used_twice_is_refused():
    norm = nn.BatchNorm(4)
    with pytest.raises(UsageError, match=r"0\.running_mean is used twice"):
        train(nn.Sequential(norm, nn.Linear(4, 4), norm))


def test_calls_out_of_order_are_refused():
    engine = Engine(around(Gain()), stage="ddp")
    with pytest.raises(UsageError, match="no backward since"):
        engine.update(0.1)
    (logits, cache), (_, stale) = engine.forward(X), engine.forward(X)
    for dy in (None, logits[:, :1], logits.sum()):
        with pytest.raises(UsageError, match=r"gradient, of shape \(12, 3\)"):
            engine.backward(dy, cache)
    engine.backward(logits, cache)
    with pytest.raises(UsageError, match="each cache once"):
        engine.backward(logits, cache)
    with pytest.raises(UsageError, match="middle of a step"):
        engine.save("state.h5")
    engine.gradients()
    with pytest.raises(UsageError, match="summed already"):
        engine.backward(logits, stale)
    engine.update(0.1)
    for cache in (stale, engine.forward(X, training=False)[1]):
        with pytest.raises(UsageError, match="since the last update"):
            engine.backward(logits, cache)


@pytest.mark.parametrize("stage", ["ddp", "zero3"])
def test_weights_set_or_frozen_behind_the_engines_back_are_refused(stage):
    engine = Engine(model := around(Gain()), stage=stage)
    model.freeze()
    engine.backward(*engine.forward(X))
    with pytest.raises(UsageError, match=r"a\.weight was frozen or thawed"):
        engine.update(0.1)
    model.layers["b"].bias.data = np.ones(3, np.float32)
    with pytest.raises(UsageError, match=r"b\.bias was replaced"):
        engine.forward(X)


class Opaque(nn.Sequential):
    def forward(self, x, context):
        return super().forward(x, context)


def told(world):
    def frozen_on_one():
        model = around(Gain())
        model.layers["slip"].gain.frozen = world.rank == 1
        Trainer(model, (X, Y))

    def own_randomness():
        model = around(Gain())
        model.layers["b"].weight.init = lambda rng, shape: np.random.default_rng().normal(size=shape)
        Engine(model, stage="ddp")

    def own_rate():
        engine = Engine(around(Gain()))
        engine.backward(*engine.forward(X + world.rank))
        engine.update(0.1 * (world.rank + 1))

    def own_weights():
        engine = Engine(around(Gain()), stage="ddp")
        engine.load_weights({"slip.gain": np.full(4, world.rank)}, part="slip")

    cases = {
        "seed": lambda: Trainer(around(Gain()), (X, Y), settings=Settings(stage="ddp", seed=42 + world.rank)),
        "engine's seed": lambda: Engine(around(Gain()), seed=world.rank),
        "optimiser": lambda: Engine(around(Gain()), optim.SGD(0.5 * world.rank)),
        "dropout": lambda: Engine(around(nn.Dropout(0.5 * world.rank))),
        "frozen": frozen_on_one,
        "initialiser": own_randomness,
        "rate": own_rate,
        "weights": own_weights,
        "data": lambda: Trainer(around(Gain()), (X[world.rank :: 2], Y[world.rank :: 2])),
        "same examples": lambda: train(around(Gain())),
        "opaque": lambda: Engine(Opaque(*(nn.Linear(256, 256) for _ in range(3)))),
        "overwrites": lambda: check_stages(around(Gain("overwrites")), X, Y),
        "nothing": lambda: train(around(Gain()), X + world.rank),
    }
    said = {}
    for name, case in cases.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                case()
                said[name] = "".join(f"warning: {each.message}" for each in caught)
            except (UsageError, AssertionError) as error:
                said[name] = f"error: {error}"
    return said


@pytest.mark.parametrize(
    ("case", "start", "detail"),
    [
        ("seed", "error", "seed is 42 on rank 0, but 43 on rank 1"),
        ("engine's seed", "error", "seed is 0 on rank 0, but 1 on rank 1"),
        ("optimiser", "error", "'momentum': 0.5"),
        ("dropout", "error", "slip.rate is 0.0 on rank 0, but 0.5 on rank 1"),
        ("frozen", "error", "slip.gain.frozen is False on rank 0, but True on rank 1"),
        ("initialiser", "error", "the checksum of b.weight"),
        ("rate", "error", "lr is 0.1 on rank 0, but 0.2 on rank 1"),
        ("weights", "error", "the checksum of slip.gain"),
        ("data", "error", "the ranks' data differ"),
        ("same examples", "warning", "every rank passed the same examples"),
        ("opaque", "warning", "nn.Chain"),
        ("overwrites", "error", "the summed gradient of slip.gain"),
    ],
)
def test_what_differs_is_named(case, start, detail):
    first, second = on_ranks(2, told)
    assert first[case].startswith(start) and detail in first[case]
    assert second[case] == (first[case] if start == "error" else "")
    assert first["nothing"] == ""

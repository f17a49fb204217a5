"""The stages against each other, to the bit, and against one plain process on the whole batch."""

from itertools import product

import numpy as np
import pytest

from minitrain import Communicator, Settings, Trainer, nn
from minitrain.data.batching import global_batch
from tests.ranks import on_ranks

STAGES = ("ddp", "zero1", "zero2", "zero3")
VARIANTS = ("ordered", "ring", "mpi")
STEPS, LR, MOMENTUM, L2, CLIP = 10, 0.1, 0.5, 0.01, 0.3
BATCH = 23  # An epoch's batches are 23, 23 and 1, so the last is smaller than N; micro-batches are unequal.
RNG = np.random.default_rng(0)
DATA = RNG.standard_normal((47, 7)), RNG.integers(0, 3, 47)


class Gain(nn.Layer):
    """A unit with one parameter: fewer than there are ranks."""

    def __init__(self):
        self.gain = nn.Parameter((1,), nn.init.constant(1.5))

    def forward(self, x, context):
        return x * self.gain.data, x

    def backward(self, dy, cache):
        self.gain.grad += (dy * cache).sum()
        return dy * self.gain.data


def awkward_model():
    """Prime sizes, a nested and tied layer, and frozen and undecayed weights in the middle of a unit."""
    tied, partly_frozen = nn.Linear(13, 13), nn.Linear(13, 11)
    partly_frozen.weight.frozen = True
    middle = nn.Sequential(tied, nn.GELU(), nn.LayerNorm(13), tied, partly_frozen)
    middle.is_unit = True
    return nn.Sequential(nn.Linear(7, 13), nn.ReLU(), nn.Dropout(0.2), middle, Gain(), nn.Linear(11, 3))


def train(comm, keep_tensors=False, **settings):
    trainer = Trainer(
        awkward_model(), DATA, DATA, Settings(batch_size=BATCH, **{"bucket_size": 0} | settings), comm=comm
    )
    gradients = []
    keep = (lambda: gradients.append(trainer.gradients())) if keep_tensors else None
    records = [trainer.step(keep) for _ in range(STEPS)]
    if keep_tensors:
        return gradients, trainer.weights(), [record["loss"] for record in records]
    return trainer.weights_sha256(), records, trainer.evaluate()


def all_cases(world):
    cases = {}
    for stage in STAGES:
        exact = {"stage": stage, "exact": True, "micro_batch_size": 5}
        cases["exact", stage] = train(world, **exact)
        cases["clipped", stage] = train(world, clip_norm=CLIP, weight_decay=L2, **exact)
        cases["bf16", stage] = train(world, precision="bf16", **exact)
        cases["rearranged", stage] = train(world, overlap=True, recompute=True, bucket_size=800, **exact)
        cases["default", stage] = train(world, stage=stage)
        cases["overlapped", stage] = train(world, stage=stage, overlap=True)
    sgd = {"optimizer": "sgd", "lr": LR, "momentum": MOMENTUM, "weight_decay": L2, "precision": "fp64"}
    for variant in VARIANTS:
        comm = Communicator(variant)
        for stage, micro in product(STAGES, (None, 3)):
            cases[variant, stage, micro] = train(comm, True, stage=stage, micro_batch_size=micro, **sgd)
    cases["clipped sgd"] = train(world, True, clip_norm=CLIP, **sgd)
    return cases


def cases_on(ranks):
    return on_ranks(ranks, all_cases)


def one_process(clip=np.inf):
    """No Trainer, no units and no collectives."""
    model = awkward_model()
    model.initialize(0, np.float64)
    parameters = model.named_parameters()
    velocity, history, losses = dict.fromkeys(parameters, 0.0), [], []
    for step in range(1, STEPS + 1):
        batch = global_batch(step, len(DATA[0]), BATCH)
        logits, cache = model.forward(DATA[0][batch], nn.Context(step=step, indices=batch))
        each, dlogits = nn.cross_entropy(logits, DATA[1][batch])
        model.backward(dlogits / len(batch), cache)
        decaying = [p for p in parameters.values() if p.decay and not p.frozen]
        losses.append(each.mean() + L2 / 2 * sum((p.data**2).sum() for p in decaying))
        history.append(
            {name: (p.grad + L2 * p.decay * p.data) * (not p.frozen) for name, p in parameters.items()}
        )
        factor = min(1, clip / np.sqrt(sum((g**2).sum() for g in history[-1].values())))
        for name, parameter in parameters.items():
            velocity[name] = MOMENTUM * velocity[name] + factor * history[-1][name]
            parameter.data -= LR * velocity[name]
            parameter.grad[...] = 0
    return history, {name: parameter.data for name, parameter in parameters.items()}, losses


def assert_matches(found, expected):
    for ours, theirs in zip([*found[0], found[1]], [*expected[0], expected[1]], strict=True):
        assert ours.keys() == theirs.keys()
        for name, tensor in theirs.items():
            assert np.abs(ours[name] - tensor).max() <= 1e-12 * np.abs(tensor).max(), name
    assert found[2] == pytest.approx(expected[2], rel=1e-12)


@pytest.mark.parametrize("ranks", [1, 2, 3, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 5))])
class TestOnRanks:
    @pytest.mark.parametrize("case", ["exact", "clipped", "bf16"])
    def test_exact_runs_have_the_bits_of_one_rank(self, ranks, case):
        for cases, stage in product(cases_on(ranks), STAGES):
            assert cases[case, stage] == cases_on(1)[0][case, "ddp"]

    def test_overlap_recomputation_and_bucketing_change_no_bit(self, ranks):
        cases = cases_on(ranks)[0]
        for stage in STAGES:
            assert cases["rearranged", stage] == cases["exact", stage]
            assert cases["overlapped", stage] == cases["default", stage]

    def test_by_default_the_stages_agree_at_a_given_rank_count(self, ranks):
        for cases, stage in product(cases_on(ranks), STAGES):
            assert cases["default", stage] == cases_on(ranks)[0]["default", "ddp"]

    @pytest.mark.parametrize("variant", VARIANTS)
    def test_gradients_and_weights_match_one_process(self, ranks, variant):
        expected = one_process()
        for stage, micro in product(STAGES, (None, 3)):
            assert_matches(cases_on(ranks)[-1][variant, stage, micro], expected)

    def test_clipping_matches_one_process(self, ranks):
        assert_matches(cases_on(ranks)[-1]["clipped sgd"], one_process(CLIP))


def test_these_comparisons_could_fail():
    """Clipping is active, and without `exact` the bits do depend on N."""
    assert max(record["gradient_norm"] for record in cases_on(1)[0]["clipped", "ddp"][1]) > CLIP
    assert cases_on(2)[0]["default", "ddp"][0] != cases_on(3)[0]["default", "ddp"][0]

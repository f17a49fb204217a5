"""A Llama with experts, on every kind of mesh against one process: to the bit if exact, and else in fp64."""

from pathlib import Path

import numpy as np
import pytest

from minitrain import Engine, Settings, Trainer, models, nn
from minitrain.errors import UsageError
from tests.ranks import on_ranks

RNG = np.random.default_rng(0)
WINDOWS = RNG.integers(0, 13, (13, 9))
TARGETS = np.where(RNG.random((13, 8)) < 0.2, -100, WINDOWS[:, 1:])
DOCUMENTS = np.cumsum(RNG.random((13, 8)) < 0.3, axis=1)


class Packed:
    def __len__(self):
        return len(WINDOWS)

    def __getitem__(self, index):
        return WINDOWS[index, :-1], TARGETS[index]

    def documents(self, indices):
        return DOCUMENTS[indices]


def llama(experts=6):
    return models.llama(13, layers=2, heads=2, width=8, ffn_width=4, experts=experts, dropout=0.1)


# An epoch's batches are 11 and 2: a short micro-batch, and then replicas with none.
EXACT = {"exact": True, "slices": 2, "context_blocks": 4, "ema": 0.5, "bucket_size": 0}
KINDS = {
    "fp32": EXACT,
    "bf16": EXACT | {"precision": "bf16", "recompute": True, "overlap": True},
    "fp64": {"precision": "fp64", "optimizer": "sgd"},
}
FIVE_AXES = {"ep_size": 2, "tp_size": 2, "pp_size": 2, "cp_size": 2, "stage": "zero3"}
MESHES = {
    "one": (1, {}),
    "EP 2": (2, {"ep_size": 2, "stage": "zero1"}),
    "DP 2": (2, {"stage": "zero3"}),
    "CP 2": (2, {"cp_size": 2, "stage": "zero2"}),
    "EP 3": (3, {"ep_size": 3, "stage": "ddp"}),
    "CP 4": (4, {"cp_size": 4}),
    "EP 2, ZB-H1": (4, {"ep_size": 2, "pp_size": 2, "pipeline": "zb-h1", "stage": "ddp"}),
    "EP 2 of 4": (4, {"ep_size": 2, "stage": "zero3"}),
    "five axes": (16, FIVE_AXES),
}


def trainer_on(world, kind, **mesh):
    settings = Settings(
        batch_size=11, micro_batch_size=3, eval_batch_size=5, lr=0.02, clip_norm=0.5, **KINDS[kind], **mesh
    )
    return Trainer(llama(), Packed(), Packed(), settings, loss=nn.token_cross_entropy, comm=world)


def train(world, kind, stop_in=None, **mesh):
    trainer = trainer_on(world, kind, **mesh)
    records = [trainer.step() for _ in range(2)]
    if stop_in:
        trainer.save(stop_in)
    records.append(trainer.step())
    return {
        "records": records,
        "evaluation": trainer.evaluate(),
        "weights": trainer.weights(),
        "hash": trainer.weights_sha256(),
        "checkpoint": Path(stop_in).read_bytes() if stop_in and world.rank == 0 else None,
    }


def runs(kind, name):
    return kind == "fp64" or name != "EP 2 of 4"


def costs(world):
    """Every expert is chosen by every token, so the load is even."""
    mixture = nn.MixtureOfExperts(8, [nn.Linear(8, 8) for _ in range(4)], active=4)
    engine = Engine(mixture, stage="ddp", ep_size=world.size, comm=world)
    for group in engine.mesh.groups.values():
        group.traffic.clear()
    engine.accumulate([(np.ones((500, 8)), None)], lambda y, _: (y.sum(axis=1), np.ones_like(y)))
    engine.update(0.1)
    return engine.units[-1].size, engine.mesh.experts.bytes_sent, engine.mesh.expert_replicas.bytes_sent


def refusal(model, **options):
    try:
        Engine(model, **options).forward(None)
    except UsageError as error:
        return str(error)


def on_meshes(world):
    found = {}
    for name, (ranks, mesh) in MESHES.items():
        for kind in KINDS if ranks == world.size else ():
            if runs(kind, name) and (ranks < 16 or kind != "bf16"):
                found[name, kind] = train(world, kind, "stopped.h5" if kind == "fp32" else None, **mesh)
    if world.size == 2:
        found["costs"] = costs(world)
        found["refusals"] = [refusal(llama(3), ep_size=2), refusal(llama(None), ep_size=2), refusal(llama())]
    return found


def cases(*kinds):
    for name, (ranks, _) in list(MESHES.items())[1:]:
        for kind in kinds:
            if runs(kind, name) and (ranks < 16 or kind != "bf16"):
                yield pytest.param(name, kind, marks=[pytest.mark.slow] * (ranks > 2))


def compared(name, kind):
    alone = on_ranks(1, on_meshes)[0]["one", kind]
    return [(found[name, kind], alone) for found in on_ranks(MESHES[name][0], on_meshes)]


@pytest.mark.parametrize(("name", "kind"), list(cases("fp32", "bf16")))
def test_an_exact_run_has_one_hash_and_one_curve(name, kind):
    for found, alone in compared(name, kind):
        for key in ("records", "hash", "evaluation"):
            assert found[key] == alone[key], key
        assert max(record["gradient_norm"] for record in found["records"]) > 0.5


@pytest.mark.parametrize(("name", "kind"), list(cases("fp64")))
def test_any_mesh_matches_one_process_in_fp64(name, kind):
    for found, alone in compared(name, kind):
        for ours, theirs in zip(found["records"], alone["records"], strict=True):
            assert ours["expert_load"] == theirs["expert_load"]
            assert ours | {"expert_load": 0} == pytest.approx(theirs | {"expert_load": 0}, rel=1e-10, abs=0)
        for key, tensor in alone["weights"].items():
            assert np.abs(found["weights"][key] - tensor).max() <= 1e-10 * np.abs(tensor).max(), key


@pytest.mark.parametrize("name", ["EP 2", pytest.param("five axes", marks=pytest.mark.slow)])
def test_a_run_that_is_stopped_on_a_mesh_ends_on_one_process_with_the_unbroken_hash(name):
    found, alone = compared(name, "fp32")[0]
    Path("copy.h5").write_bytes(found["checkpoint"])
    trainer = trainer_on(None, "fp32")
    trainer.load("copy.h5")
    trainer.step()
    assert trainer.weights_sha256() == alone["hash"]


def test_the_log_has_the_balance_and_every_tokens_experts():
    record = on_ranks(1, on_meshes)[0]["one", "fp64"]["records"][0]
    assert record["balance"] == pytest.approx(2 * 0.01, rel=0.05)  # Two blocks, whose routers start even.
    assert {name: sum(load) for name, load in record["expert_load"].items()} == {
        f"block{number}.mlp.branch.mixture": 11 * 8 * 2 for number in (1, 2)
    }


def test_a_rank_holds_half_of_the_experts_and_sends_tokens_in_their_place():
    held, tokens, gradients = on_ranks(2, on_meshes)[0]["costs"]
    assert held == 2 * (8 * 8 + 8) and gradients == 0
    assert tokens == pytest.approx(4 * (1 / 2 * 4 * 500 * 8) * 4, rel=0.001)


def test_what_does_not_fit_is_named():
    uneven, dense, no_x = on_ranks(2, on_meshes)[0]["refusals"]
    assert "divide the 3 experts and the 2 replica(s)" in uneven and "can be 1, not 2" in uneven
    assert "has none" in dense and "x[:0]" in no_x

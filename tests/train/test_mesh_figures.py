"""What a run on a mesh says of itself: its banner, its table and its summary."""

import contextlib
import gc
import io
import tempfile

import numpy as np
import pytest

from minitrain import Settings, Trainer, models, nn
from minitrain.errors import UsageError
from minitrain.train import memory_check
from minitrain.train.reporting.mesh_summary import mesh_label, replicated_names
from tests.ranks import on_ranks

TOKENS = np.arange(24 * 9).reshape(24, 9) % 7


def fit(world, heads=2, width=16, **settings):
    gc.collect()  # The last Trainer's arrays would count on the meter that they share.
    model = models.gpt(7, layers=2, heads=heads, width=width, context=8)
    settings = Settings(batch_size=8, micro_batch_size=1, steps=2, stage="zero1", **settings)
    trainer = Trainer(
        model, (TOKENS[:, :-1], TOKENS[:, 1:]), (), settings, loss=nn.token_cross_entropy, comm=world
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        return trainer.fit(folder), printed.getvalue()


def runs(world):
    found = {
        "tp and pp": fit(world, tp_size=2, pp_size=2),
        "dp and pp": fit(world, pp_size=2, pipeline="gpipe"),
        "dp": fit(world),
        "wide": fit(world, heads=4, width=64, tp_size=4),
    }
    # Enough for two micro-batches a rank, but not for eight.
    memory_check.available_memory = lambda processes: 200_000
    fit(world, tp_size=2, pp_size=2)
    with pytest.raises(UsageError) as refusal:
        fit(world, tp_size=2, pp_size=2, pipeline="gpipe")
    return found | {"refusal": str(refusal.value)}


@pytest.fixture
def found():
    return on_ranks(4, runs)[0]


def test_traffic_is_told_by_group_and_adds_up(found):
    for name, silent in {
        "tp and pp": ["data"],
        "dp and pp": ["tensor"],
        "dp": ["pipeline", "tensor"],
    }.items():
        summary, _ = found[name]
        for rank, sent in enumerate(summary["bytes_sent_by_group"]):
            assert [group for group, size in sent.items() if not size] == silent
            assert sum(sent.values()) == summary["bytes_sent_per_step"][rank]
            by_collective = summary["traffic_by_group"][rank]
            assert {g: sum(t["bytes_sent"] for t in by_collective[g].values()) for g in sent} == sent
            assert sum(t["bytes_sent"] for t in summary["traffic_per_step"][rank].values()) == sum(
                sent.values()
            )
    # Eight windows of 8 × 16 values cross the boundary, and half of the padded embedding's gradient.
    assert found["tp and pp"][0]["bytes_sent_by_group"][0]["pipeline"] == 4 * (8 * 8 * 16 + 4 * 16)


def test_tensor_parallelism_holds_a_share_and_sends_what_megatron_does(found):
    summary, _ = found["wide"]
    all_reduce = 2 * 3 / 4 * (8 * 8 * 64) * 4
    for memory, sent in zip(summary["memory_bytes"], summary["bytes_sent_per_step"], strict=True):
        assert memory["parameters"] / 4 == pytest.approx(summary["parameters"] / 4, rel=0.1)
        assert sent == pytest.approx((4 * 2 + 2) * all_reduce, rel=0.02)


def test_the_banner_says_who_holds_what(found):
    summary, printed = found["tp and pp"]
    assert summary["mesh"] == {"data": 1, "pipeline": 2, "tensor": 2}
    held = summary["memory_bytes"][0]["parameters"] // 4
    assert f"Mesh: TP 2 × PP 2\n  Pipeline stage 0: tokens to block1, {held:,} parameters" in printed
    assert "Replicated, not split: positions, block*.attention.branch.norm," in printed
    assert "Mesh" not in found["dp"][1] and "Replicated" not in found["dp and pp"][1]


def test_the_table_has_the_groups_and_the_bubble(found):
    _, printed = found["dp and pp"]
    rows = {line[:20].strip(): line[20:].split() for line in printed.splitlines()}
    assert rows["model state"][0] == rows["model state"][1] != rows["model state"][2]
    assert (
        rows["to other replicas"][0] == rows["to other replicas"][1]
        and "to tensor-parallel ranks" not in rows
    )
    assert "the pipeline stages held 4, 4 of 4 micro-batch(es) at once" in printed
    assert "The bubble, or idle time, is at least 20%" in printed
    assert found["tp and pp"][0]["most_in_flight"] == [2, 2, 1, 1]


def test_the_micro_batches_in_flight_count_towards_what_fits(found):
    assert "too large for memory" in found["refusal"] and "--pipeline 1f1b" in found["refusal"]


def test_replicated_names_are_short_and_claim_no_more_than_is_so():
    mlp = {
        "split": ["fc1.weight", "fc2.weight"],
        "replicated": ["fc2.bias", "fc3.weight", "fc3.bias", "gain"],
    }
    assert replicated_names(mlp) == "fc2.bias, fc3, gain"
    assert replicated_names({"split": ["w"], "replicated": []}) == "nothing"
    assert replicated_names({"split": [], "replicated": [f"fc{n}.w" for n in range(9)]}).endswith(
        "fc7 and 1 more"
    )


def test_the_factors_of_a_label_multiply_to_the_ranks():
    mesh = {"data": 4, "tensor": 2, "pipeline": 1, "context": 2, "experts": 2}
    assert mesh_label(mesh) == "DP 4 (EP 2) × TP 2 × CP 2"

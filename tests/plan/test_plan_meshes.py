"""The planner on a mesh: beside real runs, and beside the formulas of the papers."""

import json

import pytest

from benchmarks.planner import MESH_TOLERANCES, MESHES, beyond, byte_errors, plan
from minitrain.cli.main import main

GPT = "--recipe gpt --layers 8 --heads 8 --width 512 --context 128 --vocabulary 8 --batch-size 64"


def test_bytes_agree_with_real_runs_of_a_small_gpt():
    gpt = "--recipe gpt --layers 2 --heads 2 --width 16 --context 32 --batch-size 5"
    errors = byte_errors([f"{gpt} --tp-size 2", f"{gpt} --pp-size 2 --recompute"], 2, ["ddp"])
    assert len(errors) == 2 and beyond(MESH_TOLERANCES, errors) == {}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", MESHES)
def test_bytes_agree_with_real_runs_on_every_mesh(ranks):
    stages = ["ddp", "zero1", "zero2", "zero3"] if ranks == 8 else ["ddp", "zero3"]
    errors = byte_errors(MESHES[ranks], ranks, stages)
    assert len(errors) == len(MESHES[ranks]) * len(stages) and beyond(MESH_TOLERANCES, errors) == {}


@pytest.mark.parametrize("t", [2, 4, 8])
def test_tensor_parallelism_sends_what_megatron_does(t):
    row = plan(f"{GPT} --tp-size {t} --ranks {t}")["ddp"]
    all_reduce = 2 * (t - 1) / t * 64 * 128 * 512 * 4
    assert row["bytes_sent_by_group"] == {
        "data": 0,
        "pipeline": 0,
        "tensor": pytest.approx((4 * 8 + 2) * all_reduce, rel=0.001),
    }
    assert row["model_state_bytes"] == pytest.approx(16 * row["parameters"] / t, rel=0.04)


def test_a_model_too_large_to_run_has_the_activations_of_its_formula():
    """A block keeps 4LC values that every rank has, and 12LC + HL that are split."""
    flags = (
        "--recipe gpt --heads 96 --width 12288 --context 2048 --vocabulary 50257 --batch-size 1 --tp-size 8"
    )
    few, many = (plan(f"{flags} --ranks 8 --layers {n}")["ddp"] for n in (2, 96))
    block = (many["memory_bytes"]["activations"] - few["memory_bytes"]["activations"]) / 94
    assert block == pytest.approx(4 * 2048 * (4 * 12288 + (12 * 12288 + 96) / 8), rel=0.001)
    assert round(many["parameters"] / 1e9) == 175


def test_1f1b_holds_p_micro_batches_where_gpipe_holds_all():
    flags = f"{GPT} --pp-size 4 --ranks 4 --micro-batch-size 4"
    few, every = (plan(f"{flags} --pipeline {name}")["ddp"]["pipeline_stages"] for name in ("1f1b", "gpipe"))
    assert [stage["most_in_flight"] for stage in few] == [4, 3, 2, 1]
    assert [stage["most_in_flight"] for stage in every] == [16] * 4
    assert every[0]["memory_bytes"]["activations"] == 4 * few[0]["memory_bytes"]["activations"]


def test_the_bubble_of_equal_stages():
    row = plan(f"{GPT} --pp-size 4 --ranks 4 --micro-batch-size 8 --bandwidth 1e18 --samples-per-second 16")[
        "ddp"
    ]
    assert row["compute_seconds"] == pytest.approx(64 / 16 / 4, rel=0.001)
    assert row["bubble_seconds"] / row["step_seconds"] == pytest.approx(3 / (8 + 3), rel=0.001)


def test_only_a_group_within_one_machine_gets_its_bandwidth():
    flags = f"{GPT} --tp-size 4 --ranks 8 --bandwidth 1GB --flops 1T --local-bandwidth 100GB"
    for machine, tensor, data in ((2, 1e9, 1e9), (4, 1e11, 1e9), (6, 1e9, 1e9), (8, 1e11, 1e11)):
        row = plan(f"{flags} --ranks-per-machine {machine}")["zero1"]
        sent = row["bytes_sent_by_group"]
        assert row["communication_seconds"] == pytest.approx(sent["tensor"] / tensor + sent["data"] / data)


def ranked(flags, capsys):
    assert main(["plan", *f"{GPT} --meshes --json {flags}".split()]) == 0
    return json.loads(capsys.readouterr().out)


def test_meshes_that_fit_come_first_and_the_fastest_of_them_first(capsys):
    flags = "--ranks 16 --memory 150MB --bandwidth 1GB --latency 10us --flops 100G"
    rows = ranked(flags, capsys)
    meshes = {(row["mesh"]["tensor"], row["mesh"]["pipeline"]) for row in rows}
    assert meshes == {(t, p) for t in (1, 2, 4, 8) for p in (1, 2, 4, 8) if t * p <= 16}
    fitting = [row for row in rows if row["fits"]]
    assert 0 < len(fitting) < len(rows) and rows[: len(fitting)] == fitting
    times = [round(row["step_seconds"], 6) for row in fitting]
    assert times == sorted(times) and all(row["needed_bytes"] <= 150e6 for row in fitting)

    best = rows[0]
    mesh = f"--tp-size {best['mesh']['tensor']} --pp-size {best['mesh']['pipeline']}"
    alone = plan(f"{GPT} {flags} {mesh} --micro-batch-size {best['micro_batch_size']}")[best["stage"]]
    assert best == {key: alone[key] for key in best}


def test_the_network_decides_which_mesh_is_best(capsys):
    fast, slow = (
        ranked(f"--ranks 4 --bandwidth {speed} --flops 100G", capsys)[0] for speed in ("1TB", "10MB")
    )
    assert fast["mesh"]["pipeline"] == 1 and slow["mesh"]["pipeline"] == 4


def test_the_ranking_says_when_nothing_fits(capsys):
    assert main(["plan", *f"{GPT} --meshes --ranks 2,4096 --memory 50MB".split()]) == 0
    out = capsys.readouterr().out
    assert "On 2 rank(s) nothing fits" in out and "On 4,096 rank(s), " in out and "least traffic" in out

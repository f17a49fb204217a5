"""`plan --gpu` and `--model`: beside published runs, the papers' formulas and our own models."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import planner_published as published
from benchmarks.planner import plan
from minitrain.cli.main import main
from minitrain.parallel.schedules import gpipe
from minitrain.plan.gpu.cluster import CLUSTERS
from minitrain.plan.gpu.step import GpuStep, predict_step
from minitrain.plan.gpu.strategy import Strategy, layers_by_stage
from minitrain.plan.shape import read_model_config, shape_of_config

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
MIXTRAL = {"model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8, "num_experts_per_tok": 2}
GPT2 = {
    "model_type": "gpt2",
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 12,
    "n_positions": 1024,
    "vocab_size": 50257,
}
GPT3 = "--recipe gpt --heads 96 --width 12288 --context 2048 --vocabulary 51200 --gpu a100"


def config(**fields):
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(LLAMA_8B | fields))
    return "--model model"


def test_megatrons_runs_are_met():
    errors = abs(published.errors(published.published_runs("megatron")))
    assert len(errors) == 17 and errors.mean() <= 0.05 and errors.max() <= 0.10


@pytest.mark.slow
def test_they_are_met_when_fitted_on_the_other_half():
    errors = abs(published.held_out_errors())
    assert len(errors) == 17 and errors.mean() <= 0.05 and errors.max() <= 0.10


def test_the_flags_give_a_published_run():
    flags = "--layers 96 --batch-size 64 --micro-batch-size 1 --tp-size 8 --pp-size 8 --ranks 64"
    more = "--pipeline interleaved --virtual-stages 3 --attention selective --sequence-parallel"
    row = plan(f"{GPT3} {flags} {more}")["ddp"]
    assert row["step_seconds"] == pytest.approx(13.75, rel=0.05) and row["fits"]
    assert row["mfu"] == pytest.approx(0.514, rel=0.05)  # arXiv 2205.05198, table 5.
    assert row["tokens_per_second"] == pytest.approx(64 * 2048 / row["step_seconds"])
    parts = row["compute_seconds"] + row["communication_seconds"] + row["bubble_seconds"]
    assert parts == pytest.approx(row["step_seconds"])


@pytest.mark.parametrize(
    ("flags", "per_value"),
    [  # Korthikanti et al., table 2, with 5as/h = 80.
        ("--attention stored", 10 + 24 / 8 + 80 / 8),
        ("--attention stored --sequence-parallel", (34 + 80) / 8),
        ("--attention selective", 10 + 24 / 8),
        ("--attention flash --sequence-parallel", 34 / 8),
        ("--attention stored --recompute", 2),
    ],
)
def test_a_blocks_activations_and_its_sums_in_16_bits(flags, per_value):
    one, two = (plan(f"{GPT3} --tp-size 8 --ranks 8 --layers {n} {flags}")["ddp"] for n in (1, 2))
    values = 2048 * 12288
    assert two["memory_bytes"]["activations"] - one["memory_bytes"]["activations"] == per_value * values
    sums = 6 if "recompute" in flags else 4
    assert two["bytes_sent_per_step"] - one["bytes_sent_per_step"] == sums * 2 * 7 / 8 * 2 * values


def test_llama_8b_fits_under_zero3_and_scales():
    flags = f"{config()} --gpu h100 --per-rank-batch-size 1"
    rows = plan(f"{flags} --ranks 64")
    assert rows["zero3"]["fits"] and rows["ddp"]["bound_by"] == "memory"
    few, many = (plan(f"{flags} --ranks {ranks}")["zero3"]["step_seconds"] for ranks in (8, 128))
    assert many == pytest.approx(few, rel=0.1)
    slow = plan(f"{flags} --ranks 128 --bandwidth 10Gbit")["zero3"]
    assert slow["step_seconds"] > 3 * few and slow["bound_by"] == "data traffic"
    assert plan(f"{flags} --ranks 32768")["zero3"]["bound_by"] == "data traffic"  # By a long ring's latency.


@pytest.mark.parametrize(
    ("fields", "parameters"), [({}, 8_030_261_248), (MIXTRAL, 46_702_792_704), (GPT2, 124_439_808)]
)
def test_a_config_gives_the_published_count_with_and_without_gpus(fields, parameters):
    config(**fields)
    assert plan("--model model/config.json --ranks 8 --gpu a100")["ddp"]["parameters"] == parameters
    assert plan("--model model --ranks 8 --context 512")["ddp"]["parameters"] == parameters


def test_a_model_on_the_hub_needs_only_its_config(monkeypatch):
    config()
    monkeypatch.setattr("minitrain.interop.huggingface.hub._snapshot", lambda source: Path("model"))
    assert plan("--model hf:some/llama --gpu h100 --ranks 8")["ddp"]["parameters"] == 8_030_261_248


def test_experts_and_context_ranks_trade_memory_for_traffic():
    flags = f"{config(**MIXTRAL)} --gpu h100 --ranks 8"
    plain, experts, context = (plan(f"{flags} {more}")["ddp"] for more in ("", "--ep-size 8", "--cp-size 4"))
    mlps = 32 * 3 * 4096 * 14336
    assert plain["model_state_bytes"] - experts["model_state_bytes"] == 16 * 7 * mlps
    assert experts["bytes_sent_by_group"]["experts"] == 32 * 4 * 7 / 8 * 2 * 8192 * 4096 * 2
    assert plain["memory_bytes"]["activations"] == 4 * context["memory_bytes"]["activations"]
    assert context["bytes_sent_by_group"]["context"] == 32 * 3 * 3 / 4 * 2 * 8192 * 1024 * 2


def test_a_schedule_of_ones_own_is_scored():
    config()
    model, strategy = shape_of_config(read_model_config("model")), Strategy(batch_size=8, pp_size=4)
    own, usual, late = (
        predict_step(model, CLUSTERS["h100"], strategy, s) for s in (lambda *a: gpipe(*a), "1f1b", "zb-h1")
    )
    assert (own["most_in_flight"], usual["most_in_flight"]) == (8, 4)
    assert own["needed_bytes"] > usual["needed_bytes"] and late["bubble_seconds"] < usual["bubble_seconds"]


def test_the_ends_of_a_pipeline_get_the_fewest_layers():
    assert layers_by_stage(10, 4) == [2, 3, 3, 2] and layers_by_stage(11, 4) == [3, 3, 3, 2]
    assert layers_by_stage(2, 4) == [0, 1, 1, 0] and layers_by_stage(5, 1) == [5]


def test_the_search_covers_five_axes_and_finds_each_meshs_best_schedule(capsys):
    flags = f"{config(**MIXTRAL, num_hidden_layers=6)} --gpu a100 --context 2048 --ranks 4 --batch-size 8"
    assert main(f"plan {flags} --meshes --json".split()) == 0
    rows = json.loads(capsys.readouterr().out)
    assert all(any(row["mesh"][axis] > 1 for row in rows) for axis in rows[0]["mesh"])
    fitting = [row["step_seconds"] for row in rows if row["fits"]]
    assert fitting == sorted(fitting) == [row["step_seconds"] for row in rows[: len(fitting)]]
    assert rows[-1]["bound_by"] == "memory"

    (piped,) = (row for row in rows if row["mesh"]["pipeline"] == 4)
    model = replace(shape_of_config(read_model_config("model")), context=2048)
    steps = [
        GpuStep(model, CLUSTERS["a100"], Strategy(batch_size=8, pp_size=4, micro_batch_size=size), name)
        for name in ("1f1b", "interleaved", "zb-h1", "gpipe")
        for size in (1, 2, 4, 8)
    ]
    assert piped["step_seconds"] == min(step.seconds for step in steps if step.needed_bytes <= 80e9)

    assert main(f"plan {flags} --meshes".split()) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert all(words in out for words in ("MFU", "bound by", "Megatron-LM's 16-bit kernels", "fitted to 17"))


@pytest.mark.parametrize(
    ("fields", "flags", "message"),
    [
        ({"model_type": "mamba"}, "", "the model_type 'mamba'"),
        ({"hidden_size": "4096"}, "", "whole number as hidden_size"),
        ({"num_key_value_heads": 5}, "", "do not divide"),
        ({}, "--layers 3", "is set by --model"),
        ({}, "--attention flash", "goes with --gpu"),
        ({}, "--gpu h100 --precision fp32", "bf16 or fp16"),
        ({}, "--gpu h100 --lora-rank 8", "not with --gpu"),
        ({}, "--gpu h100 --tp-size 16", "8 key-value heads"),
        ({}, "--gpu h100 --tp-size 8 --ranks 12", "multiple of 8 ranks"),
        ({}, "--gpu h100 --pp-size 64", "at most 34 pipeline stages"),
        ({}, "--gpu h100 --ep-size 2", "must divide the 0 expert"),
        ({}, "--gpu h100 --cp-size 2 --attention stored", "needs --attention flash"),
        ({}, "--gpu h100 --meshes --ranks 997 --batch-size 2", "larger --batch-size"),
        ({}, "--timeline config.json", "ends in .png"),
    ],
)
def test_refusals(fields, flags, message, capsys):
    assert main(f"plan {config(**fields)} {flags}".split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and message in err

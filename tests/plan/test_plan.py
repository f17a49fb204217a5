import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.planner import EVERY_RECIPE, RECOMPUTING, TOLERANCES, beyond, byte_errors, plan
from minitrain.cli.common.quantities import bandwidth
from minitrain.cli.main import main

# Table 1 of Rajbhandari et al. (arXiv 1910.02054): GB a rank at stages 1, 2 and 3, as printed there.
TABLE_1 = {
    "7.5e9": {
        1: "120 120 120",
        4: "52.5 41.3 30",
        16: "35.6 21.6 7.5",
        64: "31.4 16.6 1.88",
        256: "30.4 15.4 0.47",
        1024: "30.1 15.1 0.12",
    },
    "128B": {1: "2048 2048 2048", 4: "896 704 512", 64: "536 284 32", 1024: "513 257 2"},
    "1T": {1: "16000 16000 16000", 4: "7000 5500 4000", 64: "4187 2218 250", 1024: "4011 2013 15.6"},
}


@pytest.mark.parametrize("parameters", TABLE_1)
def test_table_1_of_the_zero_paper(parameters):
    for ranks, printed in TABLE_1[parameters].items():
        rows = plan(f"--parameters {parameters} --precision fp16 --ranks {ranks}")
        unsharded = TABLE_1[parameters][1].split()[0]
        for row, text in zip(rows.values(), [unsharded, *printed.split()], strict=True):
            last_digit = 10.0 ** -len(text.partition(".")[2])
            assert abs(row["model_state_bytes"] / 1e9 - float(text)) < last_digit, row


def assert_agrees_with_real_runs(cases, ranks):
    errors = byte_errors(cases, ranks)
    assert len(errors) == 4 * len(cases)
    assert beyond(TOLERANCES, errors) == {}


@pytest.mark.slow
def test_bytes_agree_with_real_runs_whatever_changes_them():
    cases = [
        "--recipe xla-convnet --batch-size 7 --micro-batch-size 1 --bucket-size 8KB",
        "--recipe mlp --hidden 31,17 --batch-size 8 --micro-batch-size 2 --exact --precision bf16 --ema 0.9",
        "--recipe mlp --hidden 9 --per-rank-batch-size 2 --optimizer sgd --precision fp64",
        "--recipe mlp --hidden 35,35,9,20 --batch-size 9 --recompute --dropout 0.2 --bucket-size 8KB",
    ]
    assert_agrees_with_real_runs(cases, ranks=3)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_bytes_agree_with_real_runs_of_every_recipe(ranks):
    assert_agrees_with_real_runs(RECOMPUTING if ranks == 3 else EVERY_RECIPE, ranks)


def test_the_largest_model_is_the_largest_that_fits():
    flags = "--precision bf16 --ranks 64 --memory 32GB"
    rows = plan(f"--parameters 7.5e9 {flags}")
    assert [row["fits"] for row in rows.values()] == [False, True, True, True]
    assert rows["ddp"]["largest_parameters"] == 2 * 10**9
    assert rows["zero3"]["largest_parameters"] == 128 * 10**9
    for stage, row in rows.items():
        assert plan(f"--parameters {row['largest_parameters']} {flags}")[stage]["fits"]
        assert not plan(f"--parameters {row['largest_parameters'] + 1} {flags}")[stage]["fits"]


def test_a_recipe_fits_only_with_its_buffers():
    row = plan("--recipe mlp --ranks 64 --memory 1MB")["zero3"]
    assert row["model_state_bytes"] < 10**6 < row["memory_bytes"]["peak"]
    assert not row["fits"]


def test_buffers_count_once_the_units_are_known():
    flags = "--parameters 7.5e9 --ranks 4 --precision fp16 --memory 32GB"
    whole, cut = (plan(f"{flags} --units {units}")["zero3"] for units in (1, 30))
    assert whole["model_state_bytes"] == cut["model_state_bytes"] == 30 * 10**9
    assert (whole["memory_bytes"]["transient"], whole["fits"]) == (30 * 10**9, False)
    assert (cut["memory_bytes"]["transient"], cut["fits"]) == (10**9, True)
    assert whole["largest_parameters"] == 4 * 10**9


def test_a_recipe_fits_only_with_its_activations():
    flags = "--recipe mlx-resnet --ranks 1 --memory 200MB"
    kept, recomputed = (plan(f"{flags} {more}")["ddp"] for more in ("", "--recompute"))
    assert kept["memory_bytes"]["peak"] == recomputed["memory_bytes"]["peak"] < 10**7
    assert not kept["fits"] and plan(f"{flags} --micro-batch-size 64")["ddp"]["fits"]
    assert 0 < recomputed["recomputed_bytes"] < kept["memory_bytes"]["activations"]


@pytest.mark.parametrize("bandwidth", ["8Gbit", "8gbit/s", "8Gbps", "1GB/s", "1000MB", "1e9"])
def test_step_time(bandwidth):
    # A pass sends 3/4 of 4 MB in 10 × 3 messages: 3 ms + 3 ms. Rank 0 has 8 examples of 6 MFLOP each.
    rows = plan(
        f"--parameters 1e6 --units 10 --ranks 4 --batch-size 30 --bandwidth {bandwidth} --latency 100us --flops 6G"
    )
    assert [row["compute_seconds"] for row in rows.values()] == pytest.approx([0.008] * 4)
    assert [row["step_seconds"] for row in rows.values()] == pytest.approx([0.020, 0.020, 0.020, 0.026])


def test_flops_count_a_kernel_at_every_pixel():
    # Flax's CNN: 3 × 3 kernels at 28 × 28 and 14 × 14 pixels, then two dense layers.
    products = 28**2 * 10 * 32 + 14**2 * (9 * 32 + 1) * 64 + 3137 * 256 + 257 * 10
    row = plan("--recipe flax-cnn --ranks 1 --batch-size 10 --bandwidth 1GB --flops 1G")["ddp"]
    assert row["compute_seconds"] == pytest.approx(10 * 6 * products / 1e9)


def test_where_communication_takes_over():
    # Compute takes 1180/N ms, and a pass 40(N − 1)/N ms: two passes tie at N = 15.75, and three at 10.83.
    flags = "--parameters 1e7 --batch-size 11800000 --bandwidth 1GB --samples-per-second 1e7"
    rows = plan(f"{flags} --ranks 64")
    assert [row["communication_bound_from_ranks"] for row in rows.values()] == [16, 16, 16, 11]
    rows = plan(f"{flags} --ranks 12")
    assert [row["communication_bound_from_ranks"] for row in rows.values()] == [None, None, None, 11]


def test_it_needs_no_mpi_no_data_and_none_of_the_memory(tmp_path):
    program = (
        "import sys; sys.modules['mpi4py'] = None; from minitrain.cli.main import main; "
        "sys.exit(main('plan --recipe mlp --data cifar100 --hidden 1000000,1000000 --ranks 2 --json'.split()))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)[0]["parameters"] == 3073 * 10**6 + (10**6 + 1) * (10**6 + 100)


def test_the_shapes_of_named_data_and_of_a_file():
    images, labels = np.zeros((6, 4, 5), np.uint8), np.arange(6) % 3
    np.savez("own.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    assert plan("--recipe mlp --hidden 2 --data own.npz --ranks 1")["ddp"]["parameters"] == 21 * 2 + 3 * 3
    assert plan("--recipe mlp --ranks 1")["ddp"]["parameters"] == 785 * 256 + 257 * 10
    for data in ("own.npz", "mnist"):
        small, large = (plan(f"--recipe mlp --data {data} --image-size {n} --ranks 1")["ddp"] for n in (2, 3))
        assert large["parameters"] - small["parameters"] == 5 * 256
    assert plan("--recipe mlx-resnet --ranks 1")["ddp"]["parameters"] == 269_722


def test_the_table_calls_many_ranks_a_prediction(capsys):
    flags = ["plan", "--parameters", "7.5B", "--precision", "fp16", "--memory", "32GB", "--ranks"]
    assert main([*flags, "4,64"]) == 0
    out = capsys.readouterr().out
    assert ["64", "zero3", "1.88", "44.30", "yes", "128.00B"] in [line.split() for line in out.splitlines()]
    assert "prediction" in out
    assert main([*flags, "8"]) == 0
    assert "prediction" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--parameters --recipe --model is required"),
        ("--parameters 1e9 --recipe mlp", "not allowed with"),
        *((f"--parameters {bad}", "--parameters") for bad in ("0", "0.5", "nan", "inf", "1e99", "many")),
        *((f"--parameters 1e9 --ranks {bad}", "--ranks") for bad in ("0", "4,", "2,-1", "9" * 400)),
        ("--parameters 1e9 --memory 0", "--memory"),
        ("--parameters 1e9 --hidden 5", "--hidden goes with --recipe"),
        ("--parameters 1e9 --micro-batch-size 5", "needs --batch-size"),
        ("--parameters 1e9 --bandwidth 1GB --flops 1T", "needs --batch-size"),
        ("--recipe mlp --units 3", "--units goes with --parameters"),
        ("--recipe mlp --batch-size 4 --per-rank-batch-size 2", "not both"),
        ("--recipe mlp --per-rank-batch-size 0", "at least 1"),
        ("--recipe mlp --latency 1ms", "needs --bandwidth"),
        ("--recipe mlp --bandwidth 1GB --flops 1T --samples-per-second 5", "either"),
        ("--recipe mlp --bandwidth 10Gb --flops 1T", "200Mbit or 12.5GB/s"),
        ("--recipe mlp --bandwidth 0 --flops 1T", "--bandwidth"),
        ("--recipe mlp --data nowhere", "nowhere"),
        ("--parameters 1e9 --tp-size 2", "needs the model's shape"),
        ("--parameters 1e9 --meshes", "needs the model's shape"),
        ("--recipe mlp --layers 3", "does not apply"),
        ("--recipe mlp --vocabulary 3", "goes with --recipe gpt"),
        ("--recipe gpt --vocabulary 0", "at least 1"),
        ("--recipe gpt --layers 100000", "at most 1,000"),
        ("--recipe gpt --width 30", "4 does not divide 30"),
        ("--recipe gpt --tp-size 3 --ranks 6", "can be 1 × 1, 1 × 2, 1 × 3, 2 × 1, 2 × 3"),
        ("--recipe gpt --pp-size 2 --ranks 4,5", "needs a multiple of 2 ranks"),
        ("--recipe gpt --pp-size 0", "--pp-size"),
        ("--recipe gpt --meshes --tp-size 2", "for --meshes to choose"),
        ("--recipe gpt --meshes --per-rank-batch-size 2", "another batch"),
        ("--recipe gpt --bandwidth 1GB --flops 1T --local-bandwidth 9GB", "go together"),
    ],
)
def test_refusals(flags, message, capsys):
    assert main(["plan", *flags.split()]) == 2
    out, err = capsys.readouterr()
    assert out == "" and message in err and err.count("\n") == 1


@pytest.mark.parametrize("text", ["100MB/s", "100MBps", "100 MB", "800Mbps", "800mbps", "0.8Gbit/s", "1e8"])
def test_a_bandwidth_in_bits_or_in_bytes(text):
    assert bandwidth(text) == 1e8

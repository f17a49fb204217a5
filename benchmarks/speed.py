"""Time minitrain beside PyTorch, JAX and transformers, in turn, with one thread per rank."""

import argparse
import statistics
import sys
from typing import Any

import numpy as np
from tabulate import tabulate
from threadpoolctl import threadpool_info

from benchmarks.timing import (
    FFN_WIDTH,
    GPT_BATCH,
    GPTS,
    KV_HEADS,
    RANKS,
    SMOLLM2,
    VOCABULARY,
    WORKLOADS,
    median_seconds,
)
from benchmarks.turns import take_turns
from minitrain import nn
from minitrain.comm.supervision.spawn import find_mpirun
from minitrain.machine import prepare_process
from minitrain.recipes.catalogue import recipe_settings
from minitrain.recipes.images import IMAGE_RECIPES

Runs = list[dict[str, Any]]  # One program's result in each round.

STAGES = ["ddp", "zero1", "zero2", "zero3"]
_ON_IMAGES = {"minitrain": STAGES, "torch": ["DDP", "ZeRO", "FSDP2"], "jax": ["JAX"]}
# For each workload on 2 ranks, the variants that each benchmarks.time_* program runs. Ours are in lower case.
PROGRAMS = dict.fromkeys(WORKLOADS, _ON_IMAGES) | {
    "haiku-resnet": {"minitrain": ["fp32", "fp16"]},
    "gpt": {
        "minitrain": ["ddp", "zero3", "tp", "pp"],
        "torch_gpt": ["DDP", "FSDP2", "DTensor", "Pipelining"],
    },
    "large-gpt": {"minitrain": ["ddp"], "torch_gpt": ["DDP"]},
    "llama": {"minitrain": ["ddp", "zero3"], "torch_gpt": ["DDP", "FSDP2"]},
}
SAMPLED = {"sample-gpt2": "distilbert/distilgpt2", "sample-llama": SMOLLM2}
SAMPLED_TOKENS = 32
# The throughput to reach, of the first over the second.
TARGETS = {
    "mlp": [("ddp", "DDP", 1.5), ("zero3", "FSDP2", 6.0), ("fastest ZeRO stage", "JAX", 1.0)],
    "wide-mlp": [("ddp", "DDP", 1.0), ("zero3", "FSDP2", 1.8)],
    "xla-convnet": [("ddp", "DDP", 1.0), ("zero3", "FSDP2", 1.5)],
    "flax-cnn": [("ddp", "DDP", 1.0), ("zero3", "FSDP2", 1.3)],
    "mlx-resnet": [("ddp", "DDP", 1.0), ("zero3", "FSDP2", 1.5)],
    "haiku-resnet": [("fp16", "fp32", 1 / 1.5)],
    "gpt": [("ddp", "DDP", 1.0), ("zero3", "FSDP2", 1.5), ("tp", "DTensor", 1.5), ("pp", "Pipelining", 1.0)],
    "large-gpt": [("ddp", "DDP", 1.0)],
    "llama": [("ddp", "DDP", 1.0), ("zero3", "FSDP2", 1.5)],
    "lora": [("one rank", "PEFT", 1.0)],
    "context-4096": [("one rank", "PyTorch", 1 / 1.25), ("cp", "one rank", 1.6)],
    **{name: [("one rank", "transformers", 1.0)] for name in SAMPLED},
}


def sgemm_rate() -> float:
    """FLOP/s of one core on large square matrices."""
    a = np.random.default_rng(0).random((2048, 2048), np.float32)
    return 2 * 2048**3 / median_seconds(lambda: a @ a, 5)


def flops_per_step(workload: str) -> float:
    """Of the matrix products alone: y, dW and dx for each weighted layer, less the first layer's dx."""
    if workload in GPTS:
        layers, heads, width, context, _ = GPTS[workload]
        columns = 2 * width * (1 + KV_HEADS / heads) + 3 * FFN_WIDTH if workload == "llama" else 12 * width
        return 6.0 * GPT_BATCH * context * width * (layers * (columns + 2 * context) + VOCABULARY)
    recipe, shape, batch_size, hidden, _ = WORKLOADS[workload]
    model = IMAGE_RECIPES[recipe].model(shape, 10, recipe_settings(recipe, hidden=hidden))
    model.initialize()
    products: list[int] = []

    def visit(layer: nn.Layer, x: Any) -> Any:
        if isinstance(layer, nn.Sequential):
            for inner in layer.layers.values():
                x = visit(inner, x)
            return x
        if isinstance(layer, nn.Residual):
            return visit(layer.branch, x)
        y, _ = layer.forward(x, nn.Context(training=False))
        if isinstance(layer, nn.Linear | nn.Conv2d):
            products.append(2 * layer.weight.size * y.size // y.shape[-1])
        return y

    visit(model, np.zeros((1, *shape), np.float32))
    return float(batch_size * (3 * sum(products) - products[0]))


def commands_for(workload: str) -> dict[str, list[str]]:
    alone = [sys.executable, "-m"]
    on_ranks = [find_mpirun(), "-n", str(RANKS), *alone]
    if workload == "lora":
        lora = [*alone, "benchmarks.time_lora"]
        return {"one rank": [*lora, "minitrain"], "PEFT": [*lora, "peft"]}
    if workload == "context-4096":
        program = "benchmarks.long_context"
        return {
            "one rank": [*alone, program, "minitrain"],
            "cp": [*on_ranks, program, "minitrain"],
            "PyTorch": [*alone, program, "torch"],
        }
    return {
        variant: [
            *(on_ranks if program == "minitrain" else alone),
            f"benchmarks.time_{program}",
            workload,
            variant,
        ]
        for program, variants in PROGRAMS[workload].items()
        for variant in variants
    }


def measure(workload: str, rounds: int) -> dict[str, Runs]:
    if workload not in SAMPLED:
        return take_turns(commands_for(workload), rounds)
    from benchmarks.sampling import seconds_in_turn  # It loads PyTorch, so it waits until it is needed.

    sides = zip(*seconds_in_turn(SAMPLED[workload], SAMPLED_TOKENS, rounds), strict=True)
    return {
        name: [{"seconds": seconds / SAMPLED_TOKENS} for seconds in side]
        for name, side in zip(("one rank", "transformers"), sides, strict=True)
    }


def ratio_quartiles(ours: Runs, theirs: Runs) -> list[float]:
    """The ratio of throughputs is taken within each round, whose turns are seconds apart at most."""
    ratios = [b["seconds"] / a["seconds"] for a, b in zip(ours, theirs, strict=True)]
    return list(np.percentile(ratios, [25, 50, 75]))


def median_of(runs: Runs) -> float:
    return float(statistics.median(run["seconds"] for run in runs))


def peak_per_rank(name: str, runs: Runs) -> str:
    """JAX has both of its devices in one process."""
    last = runs[-1]
    return f"{last['megabytes'] / (RANKS if name == 'JAX' else 1):,.0f}" if "megabytes" in last else ""


def print_table(title: str, rows: list[dict[str, str]]) -> None:
    if rows:
        print(f"\n{title}\n\n{tabulate(rows, 'keys', tablefmt='github', disable_numparse=True)}")


def report(found: dict[str, dict[str, Runs]], rate: float) -> None:
    ratios, shares, below = [], [], []
    for workload, programs in found.items():
        seconds = {name: median_of(runs) for name, runs in programs.items()}
        for ours, theirs, target in TARGETS[workload]:
            name = ours if ours in programs else min(STAGES, key=seconds.__getitem__)
            low, median, high = ratio_quartiles(programs[name], programs[theirs])
            ms = [f"{1e3 * seconds[side]:,.{2 if seconds[side] < 0.01 else 1}f}" for side in (name, theirs)]
            ratios.append(
                {
                    "workload": workload,
                    "throughput of": f"{ours} over {theirs}",
                    "median": f"{median:.2f}×",
                    "quartiles": f"{low:.2f} to {high:.2f}",
                    "ms per step": " / ".join(ms),
                    "peak MB": " / ".join(
                        filter(None, (peak_per_rank(s, programs[s]) for s in (name, theirs)))
                    ),
                }
            )
            if median < target:
                below.append(
                    f"{workload}, {ours} over {theirs}: {median:.2f}× is below the target of {target:.2g}"
                )
        if workload in PROGRAMS:
            busy = flops_per_step(workload) / (RANKS * rate)
            cells = {name: f"{1e3 * time:.4g} ({busy / time:.0%})" for name, time in seconds.items()}
            shares.append({"workload": workload} | cells)
    print_table("Every program on 2 ranks: ms per step (share of the sgemm rate)", shares)
    print_table("Ratios", ratios)
    print("", *below, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    prepare_process()
    # PyTorch and JAX use the widest instructions that they find, so BLAS must not be held to narrower ones.
    blas = [f"{pool['internal_api']} {pool.get('architecture', '')}" for pool in threadpool_info()]
    rate, found = sgemm_rate(), {}
    try:
        for workload in args.only:
            print(f"timing {workload}", file=sys.stderr, flush=True)
            found[workload] = measure(workload, args.rounds)
    finally:  # A row that fails, or Ctrl-C, does not cost the rows before it.
        versions = {runs[0].get("version", "") for programs in found.values() for runs in programs.values()}
        libraries = ", ".join([f"numpy {np.__version__}", *blas, *sorted(versions - {""})])
        print(f"sgemm: {rate / 1e9:.0f} GFLOP/s per core; {libraries}")
        report(found, rate)


if __name__ == "__main__":
    main()

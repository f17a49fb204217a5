"""Time minitrain's stages and meshes beside PyTorch and JAX, in turn, on 2 ranks of one thread each."""

import argparse
import statistics
import sys
from collections import defaultdict
from typing import Any

import numpy as np
from tabulate import tabulate
from threadpoolctl import threadpool_info

from benchmarks.timing import GPT_BATCH, GPTS, RANKS, VOCABULARY, WORKLOADS, median_seconds
from benchmarks.turns import take_turns
from minitrain import nn
from minitrain.comm.supervision.spawn import find_mpirun
from minitrain.machine import prepare_process
from minitrain.recipes.catalogue import recipe_settings
from minitrain.recipes.images import IMAGE_RECIPES

STAGES = ["ddp", "zero1", "zero2", "zero3"]
_ON_IMAGES = {"minitrain": STAGES, "torch": ["DDP", "ZeRO", "FSDP2"], "jax": ["JAX"]}
# For each workload, the variants that each benchmarks.time_* program runs. Ours are in lower case.
PROGRAMS = dict.fromkeys(WORKLOADS, _ON_IMAGES) | {
    "haiku-resnet": {"minitrain": ["fp32", "fp16"]},
    "gpt": {
        "minitrain": ["ddp", "zero3", "tp", "pp"],
        "torch_gpt": ["DDP", "FSDP2", "DTensor", "Pipelining"],
    },
    "large-gpt": {"minitrain": ["ddp"], "torch_gpt": ["DDP"]},
}
# The throughput to reach, of the first over the second.
TARGETS = {
    "mlp": [("ddp", "DDP", 1.5), ("zero3", "FSDP2", 6.0), ("fastest stage", "JAX", 1.0)],
    "wide-mlp": [("ddp", "DDP", 1.1), ("zero3", "FSDP2", 1.8)],
    "xla-convnet": [("ddp", "DDP", 1.0), ("zero3", "FSDP2", 1.5)],
    "flax-cnn": [("ddp", "DDP", 1.0), ("zero3", "FSDP2", 1.3)],
    "mlx-resnet": [("ddp", "DDP", 1.0), ("zero3", "FSDP2", 1.5)],
    "haiku-resnet": [("fp16", "fp32", 1 / 1.5)],
    "gpt": [("ddp", "DDP", 1.0), ("zero3", "FSDP2", 1.5), ("tp", "DTensor", 1.5), ("pp", "Pipelining", 1.0)],
    "large-gpt": [("ddp", "DDP", 1.0)],
}


def sgemm_rate() -> float:
    """FLOP/s of one core on large square matrices."""
    a = np.random.default_rng(0).random((2048, 2048), np.float32)
    return 2 * 2048**3 / median_seconds(lambda: a @ a, 5)


def flops_a_step(workload: str) -> float:
    """Of the matrix products alone: y, dW and dx for each weighted layer, less the first layer's dx."""
    if workload in GPTS:
        layers, _, width, context, _ = GPTS[workload]
        return 6.0 * GPT_BATCH * context * width * (layers * (12 * width + 2 * context) + VOCABULARY)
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


def commands_for(workload: str, framework_python: str) -> dict[str, list[str]]:
    commands = {}
    for program, variants in PROGRAMS[workload].items():
        ours = program == "minitrain"
        python = [find_mpirun(), "-n", str(RANKS), sys.executable] if ours else [framework_python]
        for variant in variants:
            commands[variant] = [*python, "-m", f"benchmarks.time_{program}", workload, variant]
    return commands


def judged(ours: list[dict[str, Any]], theirs: list[dict[str, Any]], target: float) -> dict[str, str]:
    """The ratio of throughputs is taken within each round, whose turns are seconds apart at most."""
    ratios = [b["seconds"] / a["seconds"] for a, b in zip(ours, theirs, strict=True)]
    low, median, high = np.percentile(ratios, [25, 50, 75])
    return {
        "median": f"{median:.2f}×",
        "quartiles": f"{low:.2f} to {high:.2f}",
        "target": f"{target:.2g}{', MISSED' * bool(median < target)}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--framework-python", default=sys.executable, help="one that has torch, jax and optax"
    )
    args = parser.parse_args()
    prepare_process()
    rate = sgemm_rate()
    tables: dict[str, list[dict[str, str]]] = defaultdict(list)
    versions: set[str] = set()
    for workload in args.only:
        print(f"timing {workload}", file=sys.stderr, flush=True)
        found = take_turns(commands_for(workload, args.framework_python), args.rounds)
        seconds = {name: statistics.median(run["seconds"] for run in runs) for name, runs in found.items()}
        busy = flops_a_step(workload) / (RANKS * rate)
        versions |= {runs[0]["version"] for runs in found.values() if runs[0]["version"]}
        fastest = min(STAGES, key=lambda stage: seconds.get(stage, np.inf))
        for ours, theirs, target in TARGETS[workload]:
            verdict = judged(found.get(ours) or found[fastest], found[theirs], target)
            tables["Throughput ratios"].append(
                {"workload": workload, "of": f"{ours} over {theirs}"} | verdict
            )
        rows = {
            "Median ms a step": {
                name: f"{1e3 * time:.{2 if time < 0.01 else 1}f}" for name, time in seconds.items()
            },
            "Share of the sgemm rate": {name: f"{busy / time:.0%}" for name, time in seconds.items()},
            "Peak MB a rank": {
                name: f"{runs[-1]['megabytes'] * runs[-1]['processes'] / RANKS:.0f}"
                for name, runs in found.items()
            },
        }
        for title, row in rows.items():
            tables[title].append({"workload": workload} | row)
    # PyTorch and JAX use the widest instructions that they find, so BLAS must not be held to narrower ones.
    blas = [f"{pool['internal_api']} {pool.get('architecture', '')}" for pool in threadpool_info()]
    print(
        f"sgemm: {rate / 1e9:.0f} GFLOP/s a core; numpy {np.__version__}, {', '.join(blas + sorted(versions))}"
    )
    for title, table in tables.items():
        print(f"\n{title}\n\n{tabulate(table, 'keys', tablefmt='github', disable_numparse=True)}")


if __name__ == "__main__":
    main()

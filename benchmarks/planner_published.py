"""Score `minitrain plan --gpu` on published runs, and fit its constants again.

planner_published.csv has the runs, transcribed by a language model from the sources that it names. A blank was not
stated, and is taken as 1, or as no. The micro-batches and virtual stages of arXiv 2104.04473's table 1 are from
Megatron-LM's sc21 scripts. Where a source gives a rate, the step time follows from it by the source's own formula.
LLM Foundry's shapes are those that give its parameter counts. Llama 3's step times follow from its TFLOP/s by our
count of FLOP; its schedule is taken as interleaved with one block per stage, and its FSDP as ZeRO-2.
"""

import csv
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tabulate import tabulate

from minitrain.plan.gpu.cluster import CLUSTERS, Cluster
from minitrain.plan.gpu.step import GpuStep
from minitrain.plan.gpu.strategy import Strategy
from minitrain.plan.shape import ModelShape

Clusters = dict[str, Cluster]

MEAN_BOUND, WORST_BOUND = 0.05, 0.10  # On the Megatron-LM runs.
FITTED_TO_MEGATRON = ("product_share", "memory_traffic", "local_share")


@dataclass(frozen=True)
class Run:
    software: str
    name: str
    gpu: str
    model: ModelShape
    strategy: Strategy
    seconds: float
    peak_bytes: float | None

    def step(self, clusters: Clusters = CLUSTERS) -> GpuStep:
        schedule = "interleaved" if (self.strategy.virtual_stages or 1) > 1 else "1f1b"
        return GpuStep(self.model, clusters[self.gpu], self.strategy, schedule)


def published_runs(software: str | None = None) -> list[Run]:
    with Path(__file__).with_suffix(".csv").open(newline="") as file:
        return [_run(row) for row in csv.DictReader(file) if software in (None, row["software"])]


def _run(row: dict[str, str]) -> Run:
    def count(name: str) -> int:
        return int(row[name] or 1)

    is_llama = row["block"] == "llama"
    model = ModelShape(
        is_llama=is_llama,
        layers=count("layers"),
        width=count("hidden"),
        heads=count("heads"),
        kv_heads=count("kv_heads"),
        head_dim=count("hidden") // count("heads"),
        ffn_width=count("ffn"),
        vocabulary=count("vocab"),
        context=count("seq"),
        tied=not is_llama,
        dropout=row["software"] in ("megatron", "deepspeed"),
    )
    strategy = Strategy(
        batch_size=count("global_batch"),
        micro_batch_size=count("micro_batch"),
        replicas=count("dp"),
        tp_size=count("tp"),
        pp_size=count("pp"),
        cp_size=count("cp"),
        virtual_stages=8 if row["software"] == "llama3" else count("virtual_stages"),
        zero_stage=row["zero"],
        attention=row["attention"],
        recompute=row["recompute"] == "yes",
        sequence_parallel=row["sequence_parallel"] == "yes",
    )
    flops = strategy.batch_size * model.context * model.flops_per_token / strategy.ranks
    seconds = float(row["step_seconds"] or flops / (1e12 * float(row["tflops_per_gpu"])))
    peak = float(row["peak_gib"]) * 2**30 if row["peak_gib"] else None
    return Run(row["software"], row["model"], row["gpu"], model, strategy, seconds, peak)


def errors(runs: Sequence[Run], clusters: Clusters = CLUSTERS) -> np.ndarray:
    """Above 0, the planner's step is too long."""
    return np.array([run.step(clusters).seconds / run.seconds - 1 for run in runs])


def fit(runs: Sequence[Run], count: int, clusters_with: Callable[..., Clusters]) -> np.ndarray:
    """Least squares on the relative errors, for `count` slowdowns. A step's time is nearly linear in them."""
    values = np.full(count, 2.0)
    for _ in range(3):
        here = errors(runs, clusters_with(*values))
        nudged = [errors(runs, clusters_with(*values + 0.05 * unit)) for unit in np.eye(count)]
        values -= np.linalg.lstsq((np.array(nudged) - here).T / 0.05, here)[0]
    return values


def fit_megatron(runs: Sequence[Run]) -> Clusters:
    def clusters_with(products: float, traffic: float, link: float) -> Clusters:
        fitted = {"product_share": 1 / products, "memory_traffic": traffic, "local_share": 1 / link}
        return {"a100": replace(CLUSTERS["a100"], **fitted)}

    return clusters_with(*fit(runs, 3, clusters_with))


def fit_foundry() -> Cluster:
    """The H100, with flash attention's share and its own share of the peak."""

    def clusters_with(flash: float, products: float) -> Clusters:
        return {
            "a100": replace(CLUSTERS["a100"], flash_share=1 / flash),
            "h100": replace(CLUSTERS["h100"], flash_share=1 / flash, product_share=1 / products),
        }

    return clusters_with(*fit(published_runs("foundry"), 2, clusters_with))["h100"]


def held_out_errors() -> np.ndarray:
    """Every other Megatron-LM run is scored with constants that were fitted to the rest, and the other way round."""
    runs = published_runs("megatron")
    halves = runs[::2], runs[1::2]
    return np.concatenate([errors(scored, fit_megatron(fitted)) for fitted, scored in (halves, halves[::-1])])


def main() -> int:
    runs, rows = published_runs(), []
    for run, error in zip(runs, errors(runs), strict=True):
        s, step = run.strategy, run.step()
        memory = f"{run.peak_bytes / 1e9:.0f}, {step.needed_bytes / 1e9:.0f}" if run.peak_bytes else ""
        about = run.software, run.name, run.gpu, s.ranks, run.model.context, s.zero_stage, s.attention
        rows.append([*about, f"{run.seconds:.2f}", f"{step.seconds:.2f}", f"{error:+.1%}", memory])
    header = [
        "software",
        "model",
        "GPU",
        "ranks",
        "context",
        "stage",
        "attention",
        "published",
        "planned",
        "error",
    ]
    print(
        tabulate(rows, [*header, "GB: published, planned"], disable_numparse=True, stralign="right"),
        end="\n\n",
    )

    groups = {name: errors(published_runs(name)) for name in dict.fromkeys(run.software for run in runs)}
    groups["megatron, held out"] = held_out_errors()
    summary = [[name, len(e), abs(e).mean(), e.min(), e.max()] for name, e in groups.items()]
    print(tabulate(summary, ["runs of", "count", "mean error", "from", "to"], floatfmt=".1%"), end="\n\n")

    again = fit_megatron(published_runs("megatron"))["a100"]
    constants = [[name, getattr(CLUSTERS["a100"], name), getattr(again, name)] for name in FITTED_TO_MEGATRON]
    h100 = fit_foundry()
    constants += [["flash_share", CLUSTERS["h100"].flash_share, h100.flash_share]]
    constants += [["product_share of the H100", CLUSTERS["h100"].product_share, h100.product_share]]
    print(tabulate(constants, ["constant", "in use", "fitted now"], floatfmt=".3f"))
    judged = [abs(groups[name]) for name in ("megatron", "megatron, held out")]
    return 0 if all(e.mean() <= MEAN_BOUND and e.max() <= WORST_BOUND for e in judged) else 1


if __name__ == "__main__":
    sys.exit(main())

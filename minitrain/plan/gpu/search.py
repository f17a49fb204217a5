"""Every mesh of a cluster at every ZeRO stage, each with its best schedule and micro-batch size."""

from collections.abc import Iterator
from dataclasses import replace
from math import isqrt

from minitrain.engine.scheduling import ScheduleSource
from minitrain.meter.formulas import SHARDED
from minitrain.plan.gpu.cluster import Cluster
from minitrain.plan.gpu.step import GpuStep
from minitrain.plan.gpu.strategy import Strategy
from minitrain.plan.shape import ModelShape

_LEAST_TOKENS_PER_RANK = 1024  # Of a sequence, in a context group.
_MICRO_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_VIRTUAL_STAGES = (2, 3, 4, 8)


def search(
    model: ModelShape,
    cluster: Cluster,
    ranks: int,
    base: Strategy,
    schedule: ScheduleSource | None = None,
    micro_batch_size: int | None = None,
) -> list[GpuStep]:
    """Those that fit come first, fastest first. `base` gives the batch and the kernels."""
    found = []
    for mesh in _meshes(model, cluster, ranks, base):
        share = -(-mesh.batch_size // mesh.replicas)
        sizes = [micro_batch_size] if micro_batch_size else [n for n in _MICRO_BATCH_SIZES if n <= share]
        for stage in SHARDED if mesh.replicas * mesh.cp_size > 1 else ["ddp"]:
            steps = [
                GpuStep(
                    model,
                    cluster,
                    replace(mesh, zero_stage=stage, micro_batch_size=n, virtual_stages=v),
                    name,
                )
                for name, v in _schedules(model, mesh, stage, schedule)
                for n in sizes
            ]
            found += [_best(steps, cluster.memory)] if steps else []
    return sorted(found, key=lambda s: (s.needed_bytes if s.needed_bytes > cluster.memory else 0, s.seconds))


def _meshes(model: ModelShape, cluster: Cluster, ranks: int, base: Strategy) -> Iterator[Strategy]:
    """A tensor group spans at most two machines, and every replica has a sequence to work on."""
    for p in (p for p in _divisors(ranks) if p <= model.layers):
        for t in (t for t in _divisors(ranks // p) if t <= 2 * cluster.ranks_per_machine):
            for c in _divisors(ranks // (p * t)):
                replicas = ranks // (p * t * c)
                if replicas <= base.batch_size and (c == 1 or model.context >= c * _LEAST_TOKENS_PER_RANK):
                    for x in _divisors(max(model.experts, 1)):
                        mesh = replace(base, replicas=replicas, tp_size=t, pp_size=p, cp_size=c, ep_size=x)
                        if not mesh.fault(model):
                            yield mesh


def _schedules(
    model: ModelShape, mesh: Strategy, stage: str, given: ScheduleSource | None
) -> list[tuple[ScheduleSource, int | None]]:
    """With their virtual stages. GPipe is no faster than 1F1B, and holds more."""
    if mesh.pp_size == 1:
        return [("1f1b", None)]
    counts = [mesh.virtual_stages] if mesh.virtual_stages else _VIRTUAL_STAGES
    options: list[tuple[ScheduleSource, int | None]] = []
    if given in (None, "interleaved"):
        options += [("interleaved", v) for v in counts if v * mesh.pp_size <= model.layers + 2]
    if given != "interleaved" and (mesh.virtual_stages or 1) == 1:
        options[:0] = [(given, None)] if given else [("1f1b", None), ("zb-h1", None)]
    # ZeRO-2 and 3 reduce a block's gradients within its backward pass, which leaves no W to put off.
    return [option for option in options if option[0] != "zb-h1" or "gradients" not in SHARDED[stage]]


def _best(steps: list[GpuStep], memory: float) -> GpuStep:
    """Simulating takes time, so it stops when no other step's bound is better than the best so far."""
    fitting = sorted(
        (step for step in steps if step.needed_bytes <= memory), key=lambda step: step.least_seconds
    )
    if not fitting:
        return min(steps, key=lambda step: step.needed_bytes)
    best = fitting[0]
    for step in fitting[1:]:
        if step.least_seconds < best.seconds and step.seconds < best.seconds:
            best = step
    return best


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})

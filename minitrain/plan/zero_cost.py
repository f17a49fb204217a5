"""What a ZeRO stage makes a rank hold and send for its units, from the formulas, unit by unit."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from minitrain.meter import formulas
from minitrain.meter.formulas import Workload
from minitrain.nn.arrays import Array
from minitrain.parallel.layout import padded_size
from minitrain.plan.rank_share import StageShare
from minitrain.train.from_settings import rounds
from minitrain.train.settings import Settings

Traffic = defaultdict[str, Array]  # By group, the bytes and the messages that a rank sends in a step.


def no_traffic() -> Traffic:
    return defaultdict(lambda: np.zeros(2))


def zero_cost(
    stages: list[StageShare], zero_stage: str, settings: Settings, ranks: int, has_weight_passes: bool
) -> tuple[dict[str, float], Traffic, float]:
    """The model state by kind, the traffic and the transient buffers of a rank that has these pipeline `stages`."""
    state, traffic, sharded = dict[str, float](), no_traffic(), formulas.SHARDED[zero_stage]
    largest = [0.0, 0.0]
    for of_experts in (False, True):
        units = Counter(unit for each in stages for unit in (each.expert_units if of_experts else each.units))
        shared_by = settings.ep_size if of_experts else 1
        group = "expert_replicas" if shared_by > 1 else "data"
        for unit, count in units.items():
            work = _sharded(unit, settings, ranks, shared_by)
            if has_weight_passes and not of_experts:  # A W pass repeats the collectives of B.
                work = replace(work, backward_passes=2)
            for kind, size in formulas.model_state_bytes(zero_stage, work).items():
                state[kind] = state.get(kind, 0) + count * size
            sent = formulas.bytes_sent_per_step(zero_stage, work)
            passes = formulas.passes_per_step(zero_stage, work)
            if of_experts and settings.recompute and "parameters" in sharded:  # They are gathered once more.
                whole = (work.parameters + work.frozen) * settings.storage_dtype.itemsize
                sent += work.rounds * whole * (work.ranks - 1) / work.ranks
                passes += work.rounds
            traffic[group] += count * sent, count * passes * (work.ranks - 1)
            largest[of_experts] = max(largest[of_experts], _transient_bytes(zero_stage, work))
    # A block's experts run inside it, so ZeRO-2 and 3 hold the buffers of both.
    return state, traffic, sum(largest) if "gradients" in sharded else max(largest)


def _sharded(unit: Workload, settings: Settings, all_ranks: int, shared_by: int) -> Workload:
    """Experts that X ranks share have 1/X of the replicas, and get a micro-batch from each of the X."""
    ranks = settings.replicas_on(all_ranks) * settings.cp_size // shared_by
    trained, frozen = (
        padded_size(int(n) // shared_by, ranks) if n else 0 for n in (unit.parameters, unit.frozen)
    )
    gathered = unit.gathered * trained / max(unit.parameters, 1)
    work = replace(unit, parameters=trained, frozen=frozen, gathered=gathered, ranks=ranks)
    return replace(work, rounds=rounds(settings, all_ranks) * shared_by, exact=settings.exact)


def _transient_bytes(stage: str, work: Workload) -> float:
    """Of one unit. ZeRO-3 gathers its frozen weights too, and Muon's update whole tensors."""
    frozen = work.frozen * formulas.STORAGE_BYTES[work.precision] * ("parameters" in formulas.SHARDED[stage])
    is_shared = bool(formulas.SHARDED[stage]) and work.ranks > 1
    update = work.gathered * max(formulas.STORAGE_BYTES[work.precision], 4) * is_shared
    return max(formulas.transient_bytes(stage, work, work.parameters) + frozen, update)

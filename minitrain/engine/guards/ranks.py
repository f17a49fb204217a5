"""Ranks that differ in a setting, the model or its weights would each train their own thing, and none would know."""

import zlib
from collections.abc import Mapping

import numpy as np

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.hyperparameters import is_built_in

_ABSENT = "absent"


def first_difference(comm: Communicator, facts: Mapping[str, object], *, partial: bool = False) -> str | None:
    """The same answer on every rank. If `partial`, a rank need not know every fact."""
    if comm.size == 1:
        return None
    by_rank = comm.all_gather_objects({name: repr(value) for name, value in facts.items()})
    for name in dict.fromkeys(name for known in by_rank for name in known):
        values = {rank: known.get(name, _ABSENT) for rank, known in enumerate(by_rank)}
        (first, expected), *others = ((r, v) for r, v in values.items() if not partial or v != _ABSENT)
        for rank, value in others:
            if value != expected:
                return f"{name} is {expected} on rank {first}, but {value} on rank {rank}"
    return None


def require_agreement(
    comm: Communicator, facts: Mapping[str, object], advice: str, *, partial: bool = False
) -> None:
    if difference := first_difference(comm, facts, partial=partial):
        raise UsageError(f"the ranks disagree: {difference}. {advice}")


def model_facts(model: nn.Layer) -> dict[str, object]:
    facts: dict[str, object] = {}
    for name, parameter in model.named_parameters().items():
        facts |= {f"the shape of {name}": parameter.shape}
        facts |= {f"{name}.frozen": bool(parameter.frozen), f"{name}.decay": bool(parameter.decay)}
    for name, buffer in model.named_buffers().items():
        facts |= {f"{name}.frozen": buffer.frozen, f"{name}.momentum": buffer.momentum}
    for name, layer in model.named_layers().items():
        facts[f"layer {name or 'model'}"] = type(layer).__name__
        # A layer of one's own may well hold its rank, or something else that is meant to differ.
        if is_built_in(layer):
            facts |= {f"{name}.{k}": v for k, v in vars(layer).items() if isinstance(v, int | float | str)}
    return facts


def checksum(tensor: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)

"""A mesh, and where it puts a model, in a few words. The banner and the report both use these."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_MOST_NAMES = 8


def mesh_label(mesh: Mapping[str, int]) -> str:
    """Such as "DP 4 (EP 2) × TP 2", whose product is the ranks: EP divides the replicas, and adds none."""
    axes = {"DP": mesh["data"], "TP": mesh["tensor"], "PP": mesh["pipeline"], "CP": mesh.get("context", 1)}
    labels = {name: f"{name} {size}" for name, size in axes.items() if size > 1}
    if mesh.get("experts", 1) > 1:
        labels["DP"] = f"DP {mesh['data']} (EP {mesh['experts']})"
    return " × ".join(labels.values()) or "one rank"


def token_ranges(context_rank: int, cp_size: int, window: int | None) -> str:
    """Such as "tokens 8–15 and 48–55": an early piece of each window, and a late one."""
    pieces = context_rank, 2 * cp_size - 1 - context_rank
    if not window:
        return f"pieces {pieces[0] + 1} and {pieces[1] + 1} of {2 * cp_size}"
    size = window // (2 * cp_size)
    return "tokens " + " and ".join(f"{piece * size}–{(piece + 1) * size - 1}" for piece in pieces)


def expert_range(expert_rank: int, ep_size: int, experts: int | None) -> str:
    if not experts:
        return f"share {expert_rank + 1} of {ep_size} of the experts"
    first, last = expert_rank * experts // ep_size, (expert_rank + 1) * experts // ep_size - 1
    return f"expert {first}" if first == last else f"experts {first}–{last}"


def layer_range(layers: Sequence[str]) -> str:
    return layers[0] if len(layers) == 1 else f"{layers[0]} to {layers[-1]}"


def replicated_names(placement: Mapping[str, Any]) -> str:
    """A layer stands for all of its parameters, and "block*.norm" for that layer in each of several blocks."""
    partly_split = {name.rpartition(".")[0] for name in placement["split"]}
    alike: dict[str, dict[str, None]] = {}
    for name in placement["replicated"]:
        layer = name.rpartition(".")[0]
        name = layer if layer and layer not in partly_split else name
        is_nested = "." in layer
        alike.setdefault(re.sub(r"\d+", "*", name, count=1) if is_nested else name, {})[name] = None
    names = [pattern if len(found) > 1 else next(iter(found)) for pattern, found in alike.items()]
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more or "nothing"

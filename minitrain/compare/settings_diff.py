"""Which settings differ between runs."""

from collections.abc import Sequence
from typing import Any

from minitrain.compare.curves import Curve

_NOT_SETTINGS = ("format_version", "data_description", "torch_layouts", "placement")


def differing_settings(curves: Sequence[Curve]) -> dict[str, list[Any]]:
    """Each setting on which the curves differ, with their values in order."""
    configs = [_flat(curve.config) for curve in curves]
    names = dict.fromkeys(name for config in configs for name in config)
    values = {name: [config.get(name) for config in configs] for name in names}
    return {name: row for name, row in values.items() if any(value != row[0] for value in row)}


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if name in _NOT_SETTINGS:
            continue
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return flat

"""Distributed training from scratch, in NumPy and MPI. The public names are listed in docs/api.md."""

import importlib
from typing import TYPE_CHECKING, Any

from minitrain.machine import prepare_environment as _prepare_environment

if TYPE_CHECKING:
    from minitrain.check.own_model import check_stages
    from minitrain.comm import Communicator
    from minitrain.comm.supervision.launch import launch
    from minitrain.engine.engine import Engine
    from minitrain.parallel.tensor import ColumnParallelLinear, RowParallelLinear
    from minitrain.train.callbacks import Callback
    from minitrain.train.metrics import Metric
    from minitrain.train.settings import Settings
    from minitrain.train.trainer import Trainer

__all__ = [
    "Callback",
    "ColumnParallelLinear",
    "Communicator",
    "Engine",
    "Metric",
    "RowParallelLinear",
    "Settings",
    "Trainer",
    "check_stages",
    "launch",
]
__version__ = "0.2.0"

_HOMES = {
    "Callback": "train.callbacks",
    "ColumnParallelLinear": "parallel.tensor",
    "Communicator": "comm",
    "Engine": "engine.engine",
    "Metric": "train.metrics",
    "RowParallelLinear": "parallel.tensor",
    "Settings": "train.settings",
    "Trainer": "train.trainer",
    "check_stages": "check.own_model",
    "launch": "comm.supervision.launch",
}

_prepare_environment()


def __getattr__(name: str) -> Any:
    """Import on first use, so that `minitrain.nn` alone loads nothing but NumPy."""
    if name not in _HOMES:
        raise AttributeError(f"module 'minitrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"minitrain.{_HOMES[name]}"), name)

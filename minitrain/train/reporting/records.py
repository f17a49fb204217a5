"""What config.json and summary.json say of a run. docs/run-folder.md explains each entry."""

import platform
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from minitrain import __version__
from minitrain.comm.supervision.mpi_library import library_name
from minitrain.train import from_settings
from minitrain.train.callbacks import Record, Training
from minitrain.train.init_from import layouts_in
from minitrain.train.reporting.measurements import Measurements
from minitrain.train.reporting.traffic_formulas import formula_by_group


def config_of(trainer: Training) -> dict[str, Any]:
    # `export` needs the layouts, which a checkpoint cannot tell. A recipe's model can be built again.
    needs_layouts = "data_description" not in trainer.about and trainer.train_examples.count
    return trainer.settings.as_dict() | {
        **trainer.about,
        **({"torch_layouts": layouts_in(trainer).as_json()} if needs_layouts else {}),
        "optimizer_details": trainer.engine.optimizer.describe(),
        "metrics": {name: metric.direction for name, metric in trainer.metrics.items()},
        "ranks": trainer.comm.size,
        "parameters": _parameters(trainer),
        "units": len(trainer.engine.units),
        "mesh": trainer.engine.mesh.sizes,
        "placement": trainer.engine.placement,
        **trainer.fingerprints(),
        "versions": {
            "minitrain": __version__,
            "python": platform.python_version(),
            "numpy": np.__version__,
            "mpi": library_name(),
        },
    }


def summary_of(trainer: Training, evaluations: list[Record], measurements: Measurements) -> dict[str, Any]:
    """Collective."""
    settings, engine = trainer.settings, trainer.engine
    summary = {
        "stage": settings.stage,
        "ranks": trainer.comm.size,
        "mesh": trainer.engine.mesh.sizes,
        "steps": engine.position.step,
        "skipped_steps": engine.position.step - engine.position.updates,
        "parameters": _parameters(trainer),
        "train_examples": trainer.train_examples.count,
        "test_examples": trainer.test_examples.count,
        "test_loss": evaluations[-1]["loss"],
    }
    for name, metric in trainer.metrics.items():
        summary[f"test_{name}"] = evaluations[-1].get(name)
        summary[f"best_test_{name}"] = metric.best(record.get(name) for record in evaluations)
    summary |= {
        "samples_per_second": measurements.samples_per_second,
        "weights_sha256": engine.weights_sha256(),
        "workload": asdict(
            replace(engine.workload, rounds=from_settings.rounds(settings, trainer.comm.size))
        ),
    }
    if settings.cp_size * settings.ep_size > 1:
        summary["formula_by_group"] = formula_by_group(trainer)
    by_rank = engine.bookkeeping.all_gather_objects(measurements.of_this_rank())
    return summary | {name: [rank[name] for rank in by_rank] for name in by_rank[0]}


def _parameters(trainer: Training) -> int:
    return sum(parameter.size for parameter in trainer.model.named_parameters().values())

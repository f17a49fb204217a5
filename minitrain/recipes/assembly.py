"""Trainers for recipes: from settings, or from a run folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from minitrain.comm import Communicator
from minitrain.comm.shared_errors import on_first_rank
from minitrain.errors import UsageError
from minitrain.recipes.catalogue import is_recipe_run, recipe_named
from minitrain.recipes.task import TrainingTask
from minitrain.runs.folder import CHECKPOINT, read_config
from minitrain.train.settings import Settings
from minitrain.train.trainer import Trainer


def recipe_trainer(
    settings: Settings, comm: Communicator | None = None, config: dict[str, Any] | None = None
) -> Trainer:
    """The model, data, preprocessing and loss of `settings.recipe`. `config` is that of a run to be restored."""
    recipe = recipe_named(settings.recipe)
    comm = comm or Communicator(settings.collectives, timeout=settings.timeout)
    return task_trainer(recipe.task(settings, comm, config), comm, restored=config is not None)


def task_trainer(
    task: TrainingTask, comm: Communicator | None, *, restored: bool = False, **options: Any
) -> Trainer:
    """A Trainer that will be `restored` from a checkpoint needs no starting weights, which may be gone by now."""
    settings = replace(task.settings, init_from=None) if restored else task.settings
    options = {"loss": task.loss, "preprocess": task.preprocess, "comm": comm} | options
    trainer = Trainer(task.model, task.train, task.test, settings, from_recipe=True, **options)
    trainer.about |= task.about | {"init_from": task.settings.init_from}
    return trainer


def recipe_config(folder: Path, comm: Communicator) -> dict[str, Any]:
    """The config.json of a run that a recipe made."""
    config = on_first_rank(comm, lambda: read_config(folder))
    if not is_recipe_run(config):
        raise UsageError(f"{folder} is the run of a program's own model, so only that program can rebuild it")
    return config


def trained_model(folder: Path, config: dict[str, Any], comm: Communicator) -> Trainer:
    """A Trainer at the folder's checkpoint, to predict with. It needs none of the training data."""
    config = config | {"tp_size": 1, "pp_size": 1}  # The run's mesh need not fit this job's ranks.
    config |= {"ep_size": 1, "cp_size": 1, "context_blocks": None}
    trainer = task_trainer(recipe_named(config["recipe"]).task_of_run(config), comm, restored=True)
    trainer.engine.load(folder / CHECKPOINT)
    return trainer

"""minitrain's side of a check: `mpirun -n N python -m minitrain.oracles.ours SCRATCH OUT`.

It is an ordinary `fit`, watched from outside. It also writes down the inputs that the reference is given.
"""

import json
import sys
from pathlib import Path

import numpy as np

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.errors import UsageError
from minitrain.nn.layer import tensors_of
from minitrain.nn.losses import Loss
from minitrain.oracles.references import exchange
from minitrain.oracles.references.exchange import Array, Notes, Tensors
from minitrain.recipes.assembly import task_trainer
from minitrain.recipes.catalogue import recipe_named
from minitrain.train.callbacks import Callback, Record, Training
from minitrain.train.settings import Settings
from minitrain.train.trainer import Trainer


def inputs_of(trainer: Trainer, steps: int) -> Tensors:
    """The starting weights, and each step's whole batch, loaded without regard to ranks or micro-batches."""
    settings = trainer.settings
    batches = [
        trainer.train_examples.load(trainer.batch(step), settings, step) for step in range(1, steps + 1)
    ]
    x, labels = map(np.stack, zip(*batches, strict=True))
    test_x, test_labels = trainer.test_examples.load(np.arange(trainer.test_examples.count), settings)
    weights = trainer.weights()
    start = {f"weights/{name}": weights[name] for name in trainer.model.named_parameters()}
    return start | {"x": x, "labels": labels, "test_x": test_x, "test_labels": test_labels}


class Watcher(Callback):
    """Reports every step to `notes`. The Trainer must take its loss from here, which is how logits are seen."""

    def __init__(self, loss: Loss, notes: Notes, steps: int) -> None:
        self._loss = loss
        self._notes = notes
        self._watched = exchange.watched_steps(steps)
        self._outputs: list[Array] = []
        self._gradients: Tensors = {}

    def loss(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        self._outputs.append(logits.copy())
        return self._loss(logits, labels)

    def before_step(self, trainer: Training) -> None:
        self._outputs.clear()

    def before_update(self, trainer: Training) -> None:
        self._gradients = trainer.gradients() if trainer.engine.position.step + 1 in self._watched else {}

    def after_step(self, trainer: Training, record: Record) -> None:
        order = list(tensors_of(trainer.model))

        def look() -> tuple[Tensors, Tensors]:
            weights, gradients = trainer.engine.weights(), self._gradients
            backward_order = {name: gradients[name] for name in reversed(order) if name in gradients}
            return backward_order, {name: weights[name] for name in order}

        # There are two micro-batches, so rank order is the batch's order. One rank speaks for each replica.
        engine = trainer.engine
        by_rank = engine.bookkeeping.all_gather_objects(self._outputs if engine.reports else [])
        numbers = {"loss": record["loss"], "lr": record["lr"]}
        if "loss_scale" in record:
            numbers |= {"loss_scale": record["loss_scale"], "skipped": record.get("skipped", False)}
        self._notes.step(look, np.concatenate([part for parts in by_rank for part in parts]), **numbers)


def train(scratch: Path, out: Path) -> None:
    about = json.loads((scratch / exchange.PROBLEM).read_text())
    settings, steps = Settings.from_config(about), about["steps"]
    comm = Communicator(settings.collectives, timeout=settings.timeout)
    task, notes = recipe_named(settings.recipe).task(settings, comm), Notes(steps)
    if about["framework"] == "torch":  # The recipe follows XLA, whose BatchNorm tracks the biased variance.
        for layer in task.model.named_layers().values():
            if isinstance(layer, nn.BatchNorm):
                layer.unbiased = True
    watcher = Watcher(task.loss, notes, steps)
    trainer = task_trainer(task, comm, loss=watcher.loss, callbacks=[watcher])
    if trainer.engine.loss_scale:
        trainer.engine.loss_scale.growth_interval = exchange.SCALE_GROWTH_EVERY
    inputs = inputs_of(trainer, steps)
    trainer.fit(out, overwrite=True)
    unprocessed = trainer.test_examples.arrays  # `predict` scales images itself.
    test_x = unprocessed[0][: len(inputs["test_x"])] if unprocessed else inputs["test_x"]
    test_logits = trainer.predict(test_x)
    if trainer.comm.rank == 0:
        exchange.save(scratch / exchange.INPUTS, inputs)
        notes.finish(scratch / exchange.OURS, test_logits, {}, "numpy")


if __name__ == "__main__":
    try:
        train(Path(sys.argv[1]), Path(sys.argv[2]))
    except UsageError as error:  # Such as a mesh that does not fit the model. Every rank has the same one.
        if Communicator().rank == 0:
            Path(sys.argv[1], exchange.REFUSAL).write_text(str(error), encoding="utf-8")

"""The Trainer: batches, loss and metrics around an Engine. Start reading at `step`."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.comm.row_sums import gather_in_order, ordered_sum
from minitrain.data import Preprocess, batching
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.losses import Loss
from minitrain.optim import Optimizer
from minitrain.parallel.vocabulary import split_cross_entropy
from minitrain.train import batch_statistics, from_settings, guards, same_run, unused_settings
from minitrain.train.callbacks import Callback, listed
from minitrain.train.examples import Collate, Examples
from minitrain.train.fit import Fit
from minitrain.train.init_from import start_from
from minitrain.train.metrics import Metric, Score, accuracy, named_metrics
from minitrain.train.reporting.torch_layouts import layouts_in
from minitrain.train.settings import Settings


class Trainer:
    """Every rank builds the same Trainer and calls the same methods; see docs/api.md for the arguments."""

    def __init__(
        self,
        model: nn.Layer,
        train: Any = (),
        test: Any = (),
        settings: Settings | None = None,
        *,
        loss: Loss = nn.cross_entropy,
        metric: Score | Metric = accuracy,
        metrics: Mapping[str, Score | Metric] | None = None,
        collate: Collate | None = None,
        preprocess: Preprocess | None = None,
        optimizer: Optimizer | None = None,
        schedule: Callable[[int], float] | None = None,
        callbacks: Iterable[Callback] = (),
        comm: Communicator | None = None,
        from_recipe: bool = False,
    ) -> None:
        self.settings = settings = settings or Settings()
        self.unused = {} if from_recipe else unused_settings.of_program(settings, optimizer, schedule)
        unused_settings.refuse(settings, self.unused, given=self.unused)
        self.comm = comm or Communicator(settings.collectives, timeout=settings.timeout)
        self.model = model
        # Only our own loss and metric know how to do without whole logits.
        split = loss is nn.token_cross_entropy and metric is accuracy and not metrics
        self._loss = split_cross_entropy if split else loss
        self.metrics = named_metrics(metric, metrics or {})
        self.callbacks = listed(callbacks)
        self.train_examples = Examples(train, settings.train_samples, collate, preprocess)
        self.test_examples = self._examples(test, settings.test_samples)
        self.steps_per_epoch = batching.steps_per_epoch(
            self.train_examples.count, settings.batch_size, settings.drop_last
        )
        self.total_steps = settings.train_steps or settings.epochs * self.steps_per_epoch
        self._defaults = from_settings.open_defaults(
            model, settings, self.train_examples.count, self.total_steps, self.comm.size
        )
        self.keep_defaults_of(self._defaults)
        settings = self.settings
        self._schedule = schedule or (
            lambda updates: from_settings.learning_rate(self.settings, updates, self.total_steps)
        )
        self.about = from_settings.own_rules(optimizer, schedule)  # For config.json, beside the settings.
        self.stop_requested = False
        self.signal = self.agreed_signal = 0  # One that asks to stop: this rank's, and any rank's.
        self._fingerprints: dict[str, Any] = {}

        guards.check_start(settings, self.train_examples, self.test_examples, loss, optimizer, self.comm)
        batch_statistics.require_several_values(model, settings, self.train_examples)
        self.engine = from_settings.make_engine(
            model, settings, optimizer, self.comm, self.train_examples, split
        )
        self._bookkeeping = self.engine.bookkeeping
        if settings.init_from:
            start_from(settings.init_from, self.engine, lambda: layouts_in(self))

    def step(self, before_update: Callable[[], None] | None = None) -> dict[str, Any]:
        """Train on the next global batch and return its line of metrics.jsonl."""
        for callback in self.callbacks:
            callback.before_step(self)
        engine, settings, data = self.engine, self.settings, self.engine.mesh.data
        step = engine.position.step + 1
        batch = self.batch(step)

        # Deal the micro-batches. A replica that is left without one still joins the others' collectives.
        rounds = batching.micro_batches(batch, settings.micro_batch_on(self.comm.size), data.rank, data.size)
        sums = np.zeros((len(rounds), 1 + len(self.metrics)))
        for number, indices in enumerate(rounds):
            x, targets = self.train_examples.load(indices, settings, step)
            outputs, cache = engine.forward(x, indices=indices)
            doutputs = None
            if outputs is not None:  # In a pipeline, only the last stage has any.
                with np.errstate(over="ignore", invalid="ignore"):  # The Engine looks for overflow.
                    losses, doutputs = self._loss(outputs, targets)
                    sums[number] = self._sums(losses, outputs, targets)
            engine.backward(doutputs, cache, mean_over=len(batch), last=number == len(rounds) - 1)

        record = {
            "step": step,
            "epoch": (step - 1) // self.steps_per_epoch + 1,
            **self._means(sums, len(batch)),
        }
        record["loss"] += engine.penalty()
        record["lr"] = self._schedule(engine.position.updates)
        for callback in self.callbacks:
            callback.before_update(self)
        if before_update is not None:
            before_update()
        record |= engine.update(record["lr"], loss=record["loss"])

        for callback in self.callbacks:
            callback.after_step(self, record)
        return record

    def fit(
        self, out: str | Path | None = None, *, overwrite: bool = False, resume: bool = False
    ) -> dict[str, Any]:
        """Train to the end, keeping the run folder `out`, and return what its summary.json holds."""
        return Fit(self, out, overwrite=overwrite, resume=resume).run()

    def stop(self) -> None:
        """From a callback, on any rank: `fit` finishes after this step, as if it were the last."""
        self.stop_requested = True

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """The mean "loss" and each of `metrics` over the test set or `data`, each example counted once."""
        examples = self.test_examples if data is None else self._examples(data, None)
        names = ["loss", *self.metrics]
        if examples.count == 0:
            return dict.fromkeys(names, math.nan)

        def score(outputs: Array, targets: Array) -> Array:
            return self._sums(self._loss(outputs, targets)[0], outputs, targets)

        rows = np.array(
            [np.zeros(len(names)) if row is None else row for row in self._infer(examples, score)]
        )
        means = ordered_sum(gather_in_order(rows, self._bookkeeping)) / examples.count
        return dict(zip(names, means.tolist(), strict=True))

    def predict(self, data: Any) -> Array:
        """The model's outputs for every example, in input order, on every rank."""
        examples = self.train_examples.inputs_like(data)
        if examples.count == 0:
            raise UsageError("there are no examples to predict")
        by_rank = self._bookkeeping.all_gather_objects(
            self._infer(examples, lambda outputs, _: np.asarray(outputs))
        )
        return np.concatenate(
            [out for round_ in zip(*by_rank, strict=True) for out in round_ if out is not None]
        )

    def batch(self, step: int) -> Array:
        """The places in the training set of a step's examples, for all ranks together."""
        settings, count = self.settings, self.train_examples.count
        guards.require_a_batch(settings, count)
        order = {"shuffle": settings.shuffle, "drop_last": settings.drop_last}
        return batching.global_batch(step, count, settings.batch_size, seed=settings.seed, **order)

    def weights(self) -> dict[str, Array]:
        """A copy of the whole master weights and buffers by name, on every rank."""
        return self.engine.weights()

    def weights_sha256(self) -> str:
        return self.engine.weights_sha256()

    def load_weights(self, named: Mapping[str, Array], part: str = "") -> None:
        self.engine.load_weights(named, part)

    def gradients(self) -> dict[str, Array]:
        """The whole gradients by name, before clipping. Call it from a `before_update`."""
        return self.engine.gradients()

    def save(self, path: str | Path) -> None:
        self.engine.save(path, same_run.identity(self))

    def load(self, path: str | Path, last_step: int | None = None) -> None:
        """Go on from what `save` or `fit` wrote, if it is the same training, and not past `last_step`."""
        self.fingerprints()
        self.engine.load(path, lambda state: same_run.require_same_run(self, state, last_step, Path(path)))

    def keep_defaults_of(self, saved: dict[str, Any]) -> None:
        """Take the settings that the user left open from the `saved` settings of a run."""
        kept: dict[str, Any] = {name: saved[name] for name in self._defaults if saved.get(name) is not None}
        self.settings = replace(self.settings, **kept)

    def fingerprints(self) -> dict[str, Any]:
        """Hashes of the data, made once."""
        self._fingerprints = self._fingerprints or same_run.fingerprints(self)
        return self._fingerprints

    def _examples(self, source: Any, limit: int | None) -> Examples:
        """More examples, collated and scaled like those for training."""
        examples = self.train_examples.like(source, limit)
        guards.require_targets(examples, self._loss)
        return examples

    def _infer(self, examples: Examples, use: Callable[[Array, Array], Array]) -> list[Array | None]:
        """`use(outputs, targets)` for this rank's chunk in each round, or None where it has none."""
        everything, size, results = np.arange(examples.count), self.settings.eval_batch_size, []
        mesh = self.engine.mesh
        for indices in batching.micro_batches(everything, size, mesh.data.rank, mesh.data.size):
            x, targets = examples.load(indices, self.settings)
            outputs, _ = self.engine.forward(x, training=False, indices=indices)
            with np.errstate(over="ignore", invalid="ignore"):
                result = None if outputs is None else use(outputs, targets)
            results.append(result if mesh.reports else None)
        return results

    def _sums(self, losses: Array, outputs: Array, targets: Array) -> Array:
        """The sum over these examples of the loss, and of each metric."""
        values = {"loss": losses} | {
            f"metric {n}": m.score(outputs, targets) for n, m in self.metrics.items()
        }
        for name, value in values.items():
            if np.shape(value) != (len(outputs),):
                raise ValueError(f"the {name} must give one value an example, not shape {np.shape(value)}")
        return np.array([np.sum(value, dtype=np.float64) for value in values.values()])

    def _means(self, sums: Array, examples: int) -> dict[str, float]:
        """Over all ranks. A signal rides along, so that all of them stop after the same step."""
        rows = np.full((len(sums), sums.shape[1] + 1), float(self.signal))
        rows[:, :-1] = sums if self.engine.mesh.reports else 0
        rows = gather_in_order(rows, self._bookkeeping)
        self.agreed_signal = int(rows[:, -1].max())
        return dict(
            zip(["loss", *self.metrics], (ordered_sum(rows[:, :-1]) / examples).tolist(), strict=True)
        )

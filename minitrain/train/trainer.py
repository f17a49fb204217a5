"""The Trainer: batches, loss and metrics around an Engine. Start reading at `step`."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.data import Preprocess, batching
from minitrain.engine.guards.loop import overflow_ignored
from minitrain.engine.micro_batch import MicroBatch
from minitrain.engine.scores import Score, Scores, accuracy, are_tokens
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.losses import Loss
from minitrain.optim import Optimizer
from minitrain.parallel.vocabulary import split_cross_entropy
from minitrain.train import from_settings, guards, same_run, unused_settings
from minitrain.train.callbacks import Callback, checked_callbacks
from minitrain.train.examples import Collate, Examples
from minitrain.train.fit import Fit
from minitrain.train.init_from import start_from
from minitrain.train.metrics import Metric, named_metrics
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
        self.model = model = nn.add_lora(model, settings.lora_rank) if settings.lora_rank else model
        # Only our own loss and metric know how to do without whole logits.
        split = loss is nn.token_cross_entropy and metric is accuracy and not metrics
        self._loss = split_cross_entropy if split else loss
        self.metrics = named_metrics(metric, metrics or {})
        self._scores = {name: each.score for name, each in self.metrics.items()}
        self.callbacks = checked_callbacks(callbacks)
        self.train_examples = Examples(train, settings.train_samples, collate, preprocess)
        self.test_examples = self.train_examples.like(test, settings.test_samples)
        self.steps_per_epoch = batching.steps_per_epoch(
            self.train_examples.count, settings.batch_size, settings.drop_last
        )
        self.total_steps = settings.train_steps or settings.epochs * self.steps_per_epoch
        self._defaults = from_settings.open_defaults(
            model, settings, self.train_examples.count, self.total_steps, self.comm.size
        )
        self.settings = settings = replace(settings, **self._defaults)
        self._schedule = schedule or (
            lambda updates: from_settings.learning_rate(self.settings, updates, self.total_steps)
        )
        self.about = from_settings.own_objects(optimizer, schedule)  # For config.json, beside the settings.
        self.stop_requested = False
        self.signal = self.agreed_signal = 0  # One that asks to stop: this rank's, and any rank's.
        self._fingerprints: dict[str, Any] = {}

        guards.check_start(self, loss, optimizer)
        self.engine = from_settings.make_engine(
            model, settings, optimizer, self.comm, self.train_examples, split
        )
        # With plain labels, the ranks need not count targets at each step.
        arrays = self.train_examples.arrays
        self._counts_tokens = arrays is None or collate is not None or are_tokens(arrays[1])
        if settings.init_from:
            start_from(settings.init_from, self)

    def step(self, before_update: Callable[[], None] | None = None) -> dict[str, Any]:
        """Train on the next global batch and return its line of metrics.jsonl."""
        for callback in self.callbacks:
            callback.before_step(self)
        engine, settings, data = self.engine, self.settings, self.engine.mesh.data
        step = engine.position.step + 1
        batch = self.batch(step)

        # Deal the micro-batches. A replica that is left without one still joins the others' collectives.
        rounds = batching.micro_batches(batch, settings.micro_batch_on(self.comm.size), data.rank, data.size)
        means = engine.accumulate(
            (self._micro_batch(self.train_examples, indices, step) for indices in rounds),
            self._loss,
            self._scores,
            mean_over=None if self._counts_tokens else len(batch),
            signal=self.signal,  # So that all ranks stop after the same step.
        )
        self.agreed_signal = int(means.pop("signal", 0))

        record: dict[str, Any] = {"step": step, "epoch": (step - 1) // self.steps_per_epoch + 1, **means}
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
        examples = self.test_examples if data is None else self.train_examples.like(data)
        guards.require_targets(examples, self._loss)
        if examples.count == 0:
            return dict.fromkeys(["loss", *self.metrics], math.nan)
        rounds = self._evaluation_rounds(examples)
        scores = Scores(self._loss, self._scores, len(rounds))
        for number, indices in enumerate(rounds):
            outputs, targets = self._infer(examples, indices)
            if outputs is not None:
                with overflow_ignored():
                    scores.add(number, outputs, targets)
            del outputs  # Logits are large.
        return scores.means(self.engine.bookkeeping, self.engine.reports, empty=math.nan)

    def predict(self, data: Any) -> Array:
        """The model's outputs for every example, in input order, on every rank."""
        examples = self.train_examples.inputs_like(data)
        if examples.count == 0:
            raise UsageError("there are no examples to predict")
        outputs = (self._infer(examples, indices)[0] for indices in self._evaluation_rounds(examples))
        whole = (None if each is None else np.asarray(each) for each in outputs)
        by_rank = self.engine.bookkeeping.all_gather_objects(
            [each if self.engine.reports else None for each in whole]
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

    def _micro_batch(self, examples: Examples, indices: Array, step: int = 0) -> MicroBatch:
        if not len(indices) and self.engine.has_experts:  # The Engine then needs the shape of an example.
            return MicroBatch(examples.load(np.arange(1), self.settings, step)[0][:0])
        return MicroBatch(*examples.load(indices, self.settings, step), indices, examples.documents(indices))

    def _evaluation_rounds(self, examples: Examples) -> list[Array]:
        data, everything = self.engine.mesh.data, np.arange(examples.count)
        return batching.micro_batches(everything, self.settings.eval_batch_size, data.rank, data.size)

    def _infer(self, examples: Examples, indices: Array) -> tuple[Any, Any]:
        """The outputs, or None on a rank that has none, and the targets."""
        x, targets, _, documents = self._micro_batch(examples, indices)
        outputs, _ = self.engine.forward(x, training=False, indices=indices, documents=documents)
        return outputs if len(indices) else None, targets

"""Code that runs at set points of training. The logs and the display are callbacks too."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.engine.engine import Engine
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.train.examples import Examples
from minitrain.train.metrics import Metric
from minitrain.train.settings import Settings

Record = dict[str, Any]


class Training(Protocol):
    """The Trainer's public side, which is all that `fit` and the callbacks use."""

    settings: Settings
    comm: Communicator
    model: nn.Layer
    engine: Engine
    train_examples: Examples
    test_examples: Examples
    metrics: dict[str, Metric]
    callbacks: list["Callback"]
    about: dict[str, Any]
    unused: dict[str, str]
    steps_per_epoch: int
    total_steps: int
    stop_requested: bool
    signal: int
    agreed_signal: int

    def step(self) -> Record: ...

    def evaluate(self, data: Any = None) -> dict[str, float]: ...

    def gradients(self) -> dict[str, Array]: ...

    def stop(self) -> None: ...

    def save(self, path: str | Path) -> None: ...

    def load(self, path: str | Path, last_step: int | None = None) -> None: ...

    def keep_defaults_of(self, saved: dict[str, Any]) -> None: ...

    def fingerprints(self) -> dict[str, Any]: ...


class Callback:
    """Override what you need. Each method runs on every rank, so it may call the Trainer's own."""

    def on_start(self, trainer: Training) -> None:
        """Before the first step of `fit`."""

    def before_step(self, trainer: Training) -> None:
        pass

    def before_update(self, trainer: Training) -> None:
        """After the backward passes, when `trainer.gradients()` has the step's."""

    def after_step(self, trainer: Training, record: Record) -> None:
        """`record` is the step's line of metrics.jsonl."""

    def after_evaluation(self, trainer: Training, record: Record) -> None:
        """In `fit`; `record` is the line of evaluations.jsonl."""

    def on_end(self, trainer: Training, summary: Record) -> None:
        """When `fit` has finished."""


def checked_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    """A misspelt method would never be called, so a callback that overrides none is refused."""
    events = [name for name in vars(Callback) if not name.startswith("_")]
    callbacks = list(callbacks)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(f"a callback is an instance of a subclass of Callback, not {callback!r}")
        if all(getattr(type(callback), event) is getattr(Callback, event) for event in events):
            raise UsageError(
                f"{type(callback).__name__} has none of a callback's methods: {', '.join(events)}"
            )
    return callbacks

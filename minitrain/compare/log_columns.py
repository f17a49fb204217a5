"""Which of a log's columns is the step, and which the training loss."""

import re
from collections.abc import Iterable

from minitrain.errors import UsageError

_STEP_NAMES = ("global step", "step", "steps", "iteration", "iter", "it", "batch")
_EPOCH_NAMES = ("epoch", "epochs")
_OF_A_NUMBER = {"number", "num", "no", "nr", "index", "idx", "id", "current", "train", "trainer", "training"}
_NOT_THE_LOSS = {"val", "valid", "validation", "test", "eval", "scale", "min", "max"}


def words(name: str) -> list[str]:
    """Both "Train/Loss" and "trainLoss" are train and loss. Weights & Biases puts "RUN - " in front."""
    return _all_words(name.rpartition(" - ")[2])


def _all_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def column_named(names: Iterable[str], choices: Iterable[str]) -> str | None:
    by_words = {
        re.sub(r"^train(er|ing)? ", "", " ".join(words(name))): name for name in reversed(list(names))
    }
    return next((by_words[choice] for choice in choices if choice in by_words), None)


def step_column(names: list[str]) -> str | None:
    """Where a global step is logged too, the plain one restarts in every epoch or counts calls of the logger."""
    return column_named(names, _STEP_NAMES)


def epoch_column(names: list[str]) -> str | None:
    """One such as "epoch number" will do, but "epoch seconds" will not."""
    numbered = (name for name in names if {*words(name)} - _OF_A_NUMBER in ({"epoch"}, {"epochs"}))
    return column_named(names, _EPOCH_NAMES) or next(numbered, None)


def names_a_position(name: str) -> bool:
    return bool(column_named([name], _STEP_NAMES + _EPOCH_NAMES))


def is_called(name: str, column: str) -> bool:
    """Whether `--column` means this one."""
    return _all_words(column) in (words(name), _all_words(name))


def loss_candidates(names: Iterable[str], column: str | None) -> list[str]:
    said = {name: {*words(name)} for name in names}
    losses = [name for name in said if {"loss", "losses"} & said[name] and not _NOT_THE_LOSS & said[name]]
    return (
        [name for name in said if column and is_called(name, column)]
        or [name for name in said if said[name] == {"loss"}]
        or [name for name in losses if "epoch" not in said[name]]
        or losses
        or [name for name in said if said[name] == {"value"}]  # As TensorBoard exports a scalar.
    )


def loss_column(names: list[str], column: str | None) -> str:
    candidates = loss_candidates(names, column)
    is_missing = column and not any(is_called(name, column) for name in candidates)
    if is_missing and sorted(names) != ["loss", "step"]:  # Then --column was meant for another file.
        raise UsageError(f"it has no column {column!r}; it has {', '.join(map(repr, names))}")
    if len(candidates) != 1:
        listed = ", ".join(map(repr, candidates or names))
        raise UsageError(f"cannot tell which of {listed} is the training loss; name it with --column")
    return candidates[0]

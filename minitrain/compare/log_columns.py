"""Which of a log's columns is the step, and which the training loss."""

import re
from collections.abc import Iterable, Sequence

from minitrain.errors import UsageError

_STEP_WORDS = {"step", "steps", "iteration", "iterations", "iter", "iters", "it", "update", "updates"}
_EPOCH_WORDS = {"epoch", "epochs"}
_OF_A_NUMBER = {"number", "num", "no", "nr", "index", "idx", "id", "current", "train", "trainer", "training"}
_NOT_THE_LOSS = {"val", "valid", "validation", "test", "eval", "scale", "min", "max"}


def words(name: str) -> list[str]:
    """Both "Train/Loss" and "trainLoss" are train and loss. Weights & Biases puts "RUN - " in front."""
    return _all_words(name.rpartition(" - ")[2])


def _all_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _counted(name: str) -> str:
    """Both "epoch" and "current epoch number" count the epoch, but "epoch seconds" does not."""
    return " ".join(word for word in words(name) if word not in _OF_A_NUMBER)


def step_candidates(names: Sequence[str]) -> list[str]:
    """Where a global step is logged too, the plain one restarts in every epoch or counts calls of the logger."""
    return (
        [name for name in names if _counted(name) in ("global step", "global steps")]
        or [name for name in names if _counted(name) in _STEP_WORDS]
        or [name for name in names if words(name) in (["batch"], ["train", "batch"])]
    )


def epoch_column(names: Sequence[str]) -> str | None:
    epochs = [name for name in names if _counted(name) in _EPOCH_WORDS]
    return min(epochs, key=lambda name: (len(words(name)), "epochs" in words(name)), default=None)


def names_a_position(name: str) -> bool:
    return bool(step_candidates([name]) or epoch_column([name]))


def columns_called(wanted: str, names: Iterable[str]) -> list[str]:
    """Those that a flag's value may mean. Hugging Face's Trainer writes one loss as train/loss and as loss."""
    said, names = _all_words(wanted), list(names)
    return (
        [name for name in names if name == wanted]
        or [name for name in names if said in (words(name), _all_words(name))]
        or [name for name in names if said == ["train", *words(name)]]
    )


def loss_candidates(names: Iterable[str], column: str | None) -> list[str]:
    said = {name: {*words(name)} for name in names}
    losses = [name for name in said if {"loss", "losses"} & said[name] and not _NOT_THE_LOSS & said[name]]
    return (
        (columns_called(column, said) if column else [])
        or [name for name in said if said[name] == {"loss"}]
        or [name for name in losses if "epoch" not in said[name]]
        or losses
        or [name for name in said if said[name] == {"value"}]  # As TensorBoard exports a scalar.
    )


def loss_column(names: list[str], column: str | None) -> str:
    # A log with no other loss to mistake is read, since --column may have been meant for another file.
    if column and not columns_called(column, names) and sorted(names) != ["loss", "step"]:
        raise UsageError(f"it has no column {column!r}; it has {', '.join(map(repr, names))}")
    if len(candidates := loss_candidates(names, column)) != 1:
        listed = ", ".join(map(repr, candidates or names))
        raise UsageError(f"cannot tell which of {listed} is the training loss; name it with --column")
    return candidates[0]


def names_without_header(where: str, values: Sequence[object]) -> list[str]:
    """Three values are known by a date in front: MLflow's in milliseconds, and TensorBoard's in seconds."""
    if len(values) in (1, 2):
        return ["step", "loss"][-len(values) :]
    if len(values) == 3 and (date := re.fullmatch(r"\d{10}(\d{3}|\.\d+)?", str(values[0]))):
        is_mlflow = (date[1] or ".").isdigit()
        return ["wall time", "value", "step"] if is_mlflow else ["wall time", "step", "value"]
    raise UsageError(f"{where} has {len(values)} values and no names; expected a loss, or a step and a loss")

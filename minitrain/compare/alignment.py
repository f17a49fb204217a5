"""The ways in which two curves may belong together, where a log leaves open what its rows stand for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from minitrain.compare.curves import Curve
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array


@dataclass(frozen=True)
class Alignment:
    """Both curves on one axis, and the two losses at each point that they share."""

    base: Curve
    other: Curve
    steps: Array
    pairs: Array  # (steps, 2)
    assumed: tuple[str, ...] = ()  # Each goes after "if".
    epoch: int = 0  # Its steps, if the pairs are epoch means, each placed at the epoch's last step.

    def mirrored(self) -> "Alignment":
        return replace(self, base=self.other, other=self.base, pairs=self.pairs[:, ::-1])


def alignments(base: Curve, other: Curve, steps_per_epoch: int | None) -> list[Alignment]:
    """The plainest comes first."""
    found = []
    for a, about_a in _countings(base):
        for b, about_b in _countings(other):
            ways = [*_by_number(a, b), *_by_means(a, b, steps_per_epoch)]
            ways += [way.mirrored() for way in _by_means(b, a, steps_per_epoch)]
            found += [replace(way, assumed=about_a + about_b + way.assumed) for way in ways if len(way.steps)]
    if not found:
        require_epoch_length(base, other, steps_per_epoch)
        unit = "whole epoch" if "epoch" in (base.unit, other.unit) else "step"
        raise UsageError(f"{base.name} and {other.name} have no {unit} in common")
    return found


def require_epoch_length(base: Curve, other: Curve, steps_per_epoch: int | None) -> None:
    for steps, epochs in ((base, other), (other, base)):
        if epochs.unit == "epoch" != steps.unit and not (steps_per_epoch or steps.steps_per_epoch):
            raise UsageError(
                f"{epochs.name} has one loss per epoch, to be compared with epoch means, but {steps.name} does not "
                "say how long an epoch is; give --steps-per-epoch"
            )


def _countings(curve: Curve) -> Iterator[tuple[Curve, tuple[str, ...]]]:
    if not curve.may_count_from_0:
        yield curve, ()
        return
    for first in (1, 0):
        counted = replace(curve, numbers=curve.numbers + 1 - first)
        yield counted, (f"{curve.name} counts {curve.unit}s from {first}",)


def _by_number(a: Curve, b: Curve) -> Iterator[Alignment]:
    if (
        a.unit == b.unit
        or {a.unit, b.unit} == {"row", "step"}
        or (len(a.losses) == len(b.losses) and "row" in (a.unit, b.unit))
    ):
        steps, in_a, in_b = np.intersect1d(a.numbers, b.numbers, assume_unique=True, return_indices=True)
        unit = "epoch" if "epoch" in (a.unit, b.unit) else "step"
        rows = [f"the rows of {c.name} are {unit}s 1, 2, 3 and so on" for c in (a, b) if c.unit == "row"]
        yield Alignment(a, b, steps, np.column_stack([a.losses[in_a], b.losses[in_b]]), tuple(rows))


def _by_means(steps: Curve, log: Curve, steps_per_epoch: int | None) -> Iterator[Alignment]:
    """Each of the log's losses as the mean of several steps."""
    if (
        steps.unit == "epoch"
        or log.config
        or (len(log.losses) >= len(steps.losses) > 1 and log.unit != "epoch")
    ):
        return
    if log.unit == "step":  # Hugging Face's Trainer logs these, and so do many loops.
        spans = np.diff(log.numbers, prepend=0)
        if len(spans) == 1 or spans[1:].max() > 1:
            running = f"each loss of {log.name} is the mean since the one before"
            yield Alignment(steps, log, *_means(steps, log, spans, 1), (running,))
        return
    known = steps_per_epoch or steps.steps_per_epoch
    epoch = known or int(steps.numbers[-1] // log.numbers[-1])
    if not epoch or (not known and steps.numbers[-1] % log.numbers[-1]):
        return
    assumed = (f"{log.name} has one row per epoch",) * (log.unit == "row") + (
        f"an epoch is {epoch:,} steps",
    ) * (not known)
    if epoch > steps.numbers[-1]:
        return
    placed, spans = replace(log, numbers=log.numbers * epoch), np.full(len(log.numbers), epoch)
    # Keras and Lightning weigh a short last batch by its size; most loops do not.
    batch = steps.config.get("batch_size") or 1
    short = 0 if steps.config.get("drop_last") else steps.summary.get("train_examples", 0) % batch
    for last_weight in [short / batch, 1] if short else [1]:
        yield Alignment(steps, placed, *_means(steps, placed, spans, last_weight), assumed, epoch)


def _means(steps: Curve, log: Curve, spans: Array, last_weight: float) -> tuple[Array, Array]:
    """Each of the log's losses beside the mean over its span of steps, where `steps` has all of those."""
    starts = np.searchsorted(steps.numbers, log.numbers - spans, side="right")
    ends = np.searchsorted(steps.numbers, log.numbers, side="right")
    whole = (ends - starts == spans) & (spans > 0)
    weighted = np.append(steps.losses, 0.0)
    weighted[ends[whole] - 1] *= last_weight
    totals = np.add.reduceat(weighted, np.column_stack([starts, ends])[whole].ravel())[::2]
    means = totals / (spans[whole] - 1 + last_weight)
    return log.numbers[whole], np.column_stack([means, log.losses[whole]])

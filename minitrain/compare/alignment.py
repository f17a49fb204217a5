"""The ways in which two curves may belong together, where a log leaves open what its rows stand for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from minitrain.compare.curves import Curve
from minitrain.errors import UsageError


@dataclass(frozen=True)
class Alignment:
    """Both curves on one axis, and the two losses at each point that they share."""

    base: Curve
    other: Curve
    pairs: dict[int, tuple[float, float]]
    assumed: tuple[str, ...] = ()  # Each goes after "if".
    epoch: int = 0  # Its steps, if the pairs are epoch means, each placed at the epoch's last step.

    def mirrored(self) -> "Alignment":
        pairs = {step: (b, a) for step, (a, b) in self.pairs.items()}
        return replace(self, base=self.other, other=self.base, pairs=pairs)


def alignments(base: Curve, other: Curve, steps_per_epoch: int | None) -> list[Alignment]:
    """The plainest comes first."""
    found = []
    for a, about_a in _countings(base):
        for b, about_b in _countings(other):
            ways = [*_by_number(a, b), *_by_means(a, b, steps_per_epoch)]
            ways += [way.mirrored() for way in _by_means(b, a, steps_per_epoch)]
            found += [replace(way, assumed=about_a + about_b + way.assumed) for way in ways if way.pairs]
    if not found:
        require_epoch_length(base, other, steps_per_epoch)
        unit = "whole epoch" if "epoch" in (base.unit, other.unit) else "step"
        raise UsageError(f"{base.name} and {other.name} have no {unit} in common")
    return found


def require_epoch_length(base: Curve, other: Curve, steps_per_epoch: int | None) -> None:
    for steps, epochs in ((base, other), (other, base)):
        if epochs.unit == "epoch" != steps.unit and not (steps_per_epoch or steps.steps_per_epoch):
            raise UsageError(
                f"{epochs.name} has one loss an epoch, to be compared with epoch means, but {steps.name} does not "
                "say how long an epoch is; give --steps-per-epoch"
            )


def _countings(curve: Curve) -> Iterator[tuple[Curve, tuple[str, ...]]]:
    if not curve.may_count_from_0:
        yield curve, ()
        return
    for first in (1, 0):
        losses = {number + 1 - first: loss for number, loss in curve.losses.items()}
        yield replace(curve, losses=losses), (f"{curve.name} counts {curve.unit}s from {first}",)


def _by_number(a: Curve, b: Curve) -> Iterator[Alignment]:
    if (
        a.unit == b.unit
        or {a.unit, b.unit} == {"row", "step"}
        or (len(a.losses) == len(b.losses) and "row" in (a.unit, b.unit))
    ):
        pairs = {
            number: (a.losses[number], b.losses[number])
            for number in sorted(a.losses.keys() & b.losses.keys())
        }
        unit = "epoch" if "epoch" in (a.unit, b.unit) else "step"
        rows = [f"the rows of {c.name} are {unit}s 1, 2, 3 and so on" for c in (a, b) if c.unit == "row"]
        yield Alignment(a, b, pairs, tuple(rows))


def _by_means(steps: Curve, log: Curve, steps_per_epoch: int | None) -> Iterator[Alignment]:
    """Each of the log's losses as the mean of several steps."""
    if (
        steps.unit == "epoch"
        or log.config
        or (len(log.losses) >= len(steps.losses) > 1 and log.unit != "epoch")
    ):
        return
    if log.unit == "step":  # Hugging Face's Trainer logs these, and so do many loops.
        spans = {end: range(start + 1, end + 1) for start, end in pairwise([0, *log.losses])}
        if any(len(span) > 1 for span in list(spans.values())[1:]) or len(spans) == 1:
            running = f"each loss of {log.name} is the mean since the one before"
            yield Alignment(steps, log, _means(steps, log, spans, 1), (running,))
        return
    known = steps_per_epoch or steps.steps_per_epoch
    epoch = known or max(steps.losses) // max(log.losses)
    if not epoch or (not known and max(steps.losses) % max(log.losses)):
        return
    assumed = (f"{log.name} has a row an epoch",) * (log.unit == "row") + (
        f"an epoch is {epoch:,} steps",
    ) * (not known)
    placed = replace(log, losses={number * epoch: loss for number, loss in log.losses.items()})
    spans = {end: range(end - epoch + 1, end + 1) for end in placed.losses}
    # Keras and Lightning weigh a short last batch by its size; most loops do not.
    batch = steps.config.get("batch_size") or 1
    short = 0 if steps.config.get("drop_last") else steps.summary.get("train_examples", 0) % batch
    for last_weight in [short / batch, 1] if short else [1]:
        yield Alignment(steps, placed, _means(steps, placed, spans, last_weight), assumed, epoch)


def _means(
    steps: Curve, log: Curve, spans: dict[int, range], last_weight: float
) -> dict[int, tuple[float, float]]:
    """Over the spans that `steps` has whole."""
    pairs = {}
    for end, span in spans.items():
        if span and all(step in steps.losses for step in span):
            total = sum(steps.losses[step] for step in span[:-1]) + last_weight * steps.losses[end]
            pairs[end] = (total / (len(span) - 1 + last_weight), log.losses[end])
    return pairs

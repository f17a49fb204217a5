"""What is measured of the outputs besides the loss: one value per example, reported as a mean."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from minitrain.engine.scores import LOG_NAMES, Score, accuracy
from minitrain.errors import UsageError


@dataclass(frozen=True)
class Metric:
    """`score(outputs, targets)` gives one value per example. Without `lower_is_better`, no value is the best."""

    score: Score
    lower_is_better: bool | None = None

    @property
    def direction(self) -> str | None:
        return None if self.lower_is_better is None else "lower" if self.lower_is_better else "higher"

    def best(self, values: Iterable[float | None]) -> float:
        if self.direction is None:
            return math.nan
        known = [value for value in values if value is not None and not math.isnan(value)]
        return (min if self.lower_is_better else max)(known, default=math.nan)


def named_metrics(first: Score | Metric, others: Mapping[str, Score | Metric]) -> dict[str, Metric]:
    """The first is always there, as "accuracy"."""
    for name in others:
        if not isinstance(name, str) or name in LOG_NAMES or name.startswith("ema_"):
            raise UsageError(f"a metric cannot be named {name!r}: the logs need that name")
    every = {"accuracy": first, **others}
    return {
        name: metric if isinstance(metric, Metric) else Metric(metric, False if metric is accuracy else None)
        for name, metric in every.items()
    }

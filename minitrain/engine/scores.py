"""The loss and the metrics, as means over the global batch. A mean is a sum and a count.

A rank sees only its own micro-batches, and the mean of their means would be wrong as soon as they differ in size.
So ranks add sums, and divide once, by the global count: of the examples, or of the tokens whose target is not −100.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.comm.row_sums import gather_in_order, ordered_sum
from minitrain.engine.micro_batch import Pass
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.checks.tokens import IGNORED
from minitrain.nn.losses import Loss
from minitrain.parallel.vocabulary import split_cross_entropy

Score = Callable[[Array, Array], Array]  # Outputs and targets → one value per example.

LOG_NAMES = (
    "step",
    "epoch",
    "loss",
    "lr",
    "gradient_norm",
    "loss_scale",
    "skipped",
    "examples",
    "signal",
    "expert_load",
)
_COUNTS = 4  # The length of what `_counts` returns.


def accuracy(outputs: Array, targets: Array) -> Array:
    """Whether each example's largest output is at its label; NaN where the targets are no labels."""
    if targets.dtype.kind not in "iu" or outputs.shape[:-1] != targets.shape:
        return np.full(len(outputs), np.nan)
    hits: Array = outputs.argmax(axis=-1) == targets
    return hits if hits.ndim == 1 else hits.reshape(len(hits), -1).mean(axis=1)


def are_tokens(targets: Any) -> bool:
    return isinstance(targets, np.ndarray) and targets.ndim == 2 and targets.dtype.kind in "iu"


def divisors(batches: Sequence[Pass], loss: Loss, data: Communicator) -> tuple[int, list[float]]:
    """The global batch's examples, and what each micro-batch's summed loss is divided by. Collective."""
    own = np.sum([_counts(batch.targets, batch.examples) for batch in batches], axis=0)
    by_replica = data.all_gather(np.array([[len(batches), *own]]))
    if len(set(by_replica[:, 0])) > 1:
        raise UsageError(
            f"the replicas gave accumulate {by_replica[:, 0].tolist()} micro-batches, but all must give the same "
            "number. One that has too few fills up with empty arrays"
        )
    examples, counted, ignored, _ = by_replica[:, 1:].sum(axis=0).tolist()
    if not _is_token_mean(loss, counted, ignored):
        return examples, [max(examples, 1)] * len(batches)
    # An example's loss is its tokens' sum over L, so this turns the sum over examples into the mean over tokens.
    return examples, [max(counted, 1) / max(_length(batch.targets), 1) for batch in batches]


class Scores:
    """One row for each of a replica's micro-batches: its counts, and its sums of the loss and of each metric."""

    def __init__(self, loss: Loss, metrics: Mapping[str, Score], micro_batches: int) -> None:
        self._loss, self._metrics = loss, metrics
        self._rows = np.zeros((micro_batches, _COUNTS + 1 + len(metrics)))
        self._terms: list[tuple[str, float]] = []
        self._loads: list[tuple[str, Array]] = []

    def add(self, number: int, outputs: Array, targets: Any) -> Array:
        """Score micro-batch `number`, and return the gradient of its summed loss."""
        losses, doutputs = self._loss(outputs, targets)
        values = {"loss": losses} | {
            f"metric {n}": score(outputs, targets) for n, score in self._metrics.items()
        }
        for name, value in values.items():
            if np.shape(value) != (len(outputs),):
                raise ValueError(f"the {name} must give one value per example, not shape {np.shape(value)}")
        sums = [np.sum(value, dtype=np.float64) for value in values.values()]
        self._rows[number] = *_counts(targets, len(outputs)), *sums
        return doutputs

    def add_terms(self, passes: Sequence[Pass], context_rank: int) -> None:
        """What this rank's layers added to the loss. A micro-batch's terms count as often as it has examples."""
        for each in passes:
            terms = each.context.loss_terms.values() if each.examples else ()
            # A term of the whole window is on every context rank.
            own = [term for term in terms if term.share < 1 or context_rank == 0]
            self._loads += [load for term in own for load in (term.load or {}).items()]
            self._terms += [(term.name, term.value * term.share * each.examples) for term in own]

    def means(
        self, world: Communicator, reports: bool, signal: int = 0, empty: float = 0.0
    ) -> dict[str, Any]:
        """By name, the same on every rank; `empty` where nothing counts. Collective.

        To save a collective, the largest `signal` of any rank travels along, and is among the results unless it is 0.
        """
        rows = np.empty((len(self._rows), 2 + self._rows.shape[1]))
        rows[:, :2], rows[:, 2:] = (signal, len(self._terms)), self._rows if reports else 0
        rows = gather_in_order(rows, world)
        signal, has_terms = rows[:, :2].max(axis=0)
        examples, counted, ignored, _ = rows[:, 2 : 2 + _COUNTS].sum(axis=0)
        lengths, sums = rows[:, 1 + _COUNTS, None], rows[:, 2 + _COUNTS :]

        means = ordered_sum(sums) / examples if examples else np.full(sums.shape[1], empty)
        if _is_token_mean(self._loss, counted, ignored):
            by_token = [True, *(score is accuracy for score in self._metrics.values())]
            means = np.where(by_token, ordered_sum(sums * lengths) / counted if counted else empty, means)
        result = dict(zip(["loss", *self._metrics], means.tolist(), strict=True))
        if has_terms:
            self._add_terms_to(result, examples, world)
        return result | {"signal": int(signal)} if signal else result

    def _add_terms_to(self, result: dict[str, Any], examples: float, world: Communicator) -> None:
        """They are added in ascending order of value, which does not depend on the rank that had each."""
        by_rank = world.all_gather_objects((self._terms, self._loads))
        totals: dict[str, float] = {}
        for name, value in sorted(term for terms, _ in by_rank for term in terms):
            totals[name] = totals.get(name, 0.0) + value
        for name, total in totals.items():
            if name in result or name in LOG_NAMES:
                raise UsageError(f"a layer adds a loss term named {name!r}, but the logs need that name")
            result[name] = float(total / examples)
            result["loss"] += result[name]
        loads: dict[str, Any] = {}
        for name, load in (each for _, own in by_rank for each in own):
            loads[name] = loads.get(name, 0) + load
        if loads:
            result["expert_load"] = {name: loads[name].tolist() for name in sorted(loads)}


def _counts(targets: Any, examples: int) -> tuple[int, int, int, int]:
    """Examples, tokens that count, tokens that do not, and the length L of an example."""
    if not are_tokens(targets):
        return examples, 0, 0, 0
    ignored = int(np.count_nonzero(targets == IGNORED))
    return examples, targets.size - ignored, ignored, _length(targets)


def _length(targets: Any) -> int:
    return targets.shape[1] if are_tokens(targets) else 0


def _is_token_mean(loss: Loss, counted: float, ignored: float) -> bool:
    """A loss of one's own is a mean over examples, unless some target is −100."""
    return bool(ignored or (counted and loss in (nn.token_cross_entropy, split_cross_entropy)))

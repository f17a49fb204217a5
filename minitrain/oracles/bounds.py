"""Measure how far two runs' notes are apart, and find the first place where that is too far."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from minitrain.nn.checks.relative_error import relative_error
from minitrain.oracles.cases import Case
from minitrain.oracles.references.exchange import Tensors, named_under, watched_steps

# In the order in which a step produces them, so that the first difference is nearest to its cause.
KINDS = {
    "inputs": "inputs of the recording",
    "loss_scale": "loss scale",
    "statistics": "BatchNorm statistics",
    "logits": "logits",
    "loss": "loss",
    "gradients": "gradients",
    "skipped": "skipped steps",
    "lr": "learning rate",
    "weights": "weights",
    "evaluation": "evaluation logits",
}
_SERIES = ("loss_scale", "loss", "skipped", "lr")
_NEAR_ZERO = 1e-4
# Their float32 BatchNorm rounds too coarsely to be a yardstick for 1e-5; docs/oracles.md has the figures.
_ROUGH_IN_FP32 = {("mlx", "mlx-resnet"), ("xla", "xla-convnet")}


@dataclass(frozen=True)
class Deviation:
    step: int
    kind: str
    name: str  # Of the tensor; empty for a number.
    error: float
    bound: float | None  # None where correct programs drift apart, so the error is only shown.

    @property
    def too_large(self) -> bool:
        return self.bound is not None and not self.error <= self.bound


def bound_for(case: Case, kind: str, step: int) -> float | None:
    """Only float64 leaves room to tell a fault from rounding that training has amplified."""
    if kind in ("loss_scale", "skipped"):
        return 0.0
    if case.precision == "fp64":
        return 1e-10 if kind in _SERIES else 1e-8
    if kind in ("inputs", "lr"):
        return 1e-5
    if case.precision == "fp32":
        if kind in ("statistics", "gradients") and (case.framework, case.recipe) in _ROUGH_IN_FP32:
            return None
        # Adam's first update is about lr·sign(g), so rounding decides it wherever g is near zero.
        return 1e-5 if step == 1 and kind not in ("weights", "evaluation") else None
    return 1e-2 if kind == "loss" and step <= 10 else None


def differences(ours: Tensors, theirs: Tensors, case: Case) -> list[Deviation]:
    """Every comparison, by step and then in the order of KINDS. `theirs` may go on for more steps."""
    return [
        Deviation(step, kind, name, error, bound_for(case, kind, step))
        for step in range(len(ours["loss"]) + 1)
        for kind in KINDS
        for name, error in _errors(kind, step, ours, theirs)
    ]


def _errors(kind: str, step: int, ours: Tensors, theirs: Tensors) -> Iterator[tuple[str, float]]:
    if kind not in _SERIES:
        if not _nothing_to_compare(kind, step, ours, theirs):
            prefix = f"{step}/{kind}/"
            yield from _tensor_errors(named_under(prefix, ours), named_under(prefix, theirs))
    elif step and (kind in ours or kind in theirs):
        a, b = (notes[kind][step - 1 : step] if kind in notes else None for notes in (ours, theirs))
        yield "", relative_error(a, b)


def _nothing_to_compare(kind: str, step: int, ours: Tensors, theirs: Tensors) -> bool:
    if step and step not in watched_steps(len(ours["loss"])) & watched_steps(len(theirs["loss"])):
        return True
    if kind == "evaluation":
        return len(ours["loss"]) != len(theirs["loss"])
    if "skipped" in theirs and step:  # Overflowed gradients, and averages of no batch yet, mean nothing.
        skipped = theirs["skipped"][:step]
        return bool(kind == "gradients" and skipped[-1]) or bool(kind == "statistics" and skipped.all())
    return False


def _tensor_errors(ours: Tensors, theirs: Tensors) -> Iterator[tuple[str, float]]:
    """A tensor that is near zero, being all rounding, is measured against the model's largest instead."""
    largest = max((float(np.abs(t[np.isfinite(t)]).max(initial=0)) for t in theirs.values()), default=0.0)
    for name in ours | theirs:
        yield name, relative_error(ours.get(name), theirs.get(name), _NEAR_ZERO * largest)

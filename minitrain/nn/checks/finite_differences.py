"""Compare a gradient with measured slopes, without being fooled by the kinks of ReLU and max."""

from collections.abc import Callable

import numpy as np

from minitrain.nn.arrays import Array

_STEPS = (1e-6, 1e-7, 1e-8)


class Slopes:
    """∂L/∂v ≈ (L(v + ε) − L(v − ε)) / 2ε at the `chosen` entries v of `values`, where L = Σ terms()."""

    def __init__(self, terms: Callable[[], Array], values: Array, chosen: Array) -> None:
        self._terms, self._values, self._chosen = terms, values, chosen
        self._here = terms()
        self._measured: dict[tuple[int, float], tuple[float, float]] = {}
        # The floor keeps rounding noise from counting against a gradient that is truly zero.
        self._scale = max([0.1, *(abs(self._at(index, _STEPS[0])[0]) for index in chosen)])

    def error(self, gradient: Array, tolerance: float) -> float | None:
        """The largest relative error; None if every entry lies on a kink, where there is no slope to compare."""
        errors = []
        for index in self._chosen:
            if (error := self._error_at(index, gradient.flat[index], tolerance)) is None:
                continue
            errors.append(error)
            if not error <= tolerance:
                break  # One wrong entry settles it, and each costs further passes.
        return float(np.max(errors)) if errors else None

    def _error_at(self, index: int, gradient: float, tolerance: float) -> float | None:
        misses = []
        for step in _STEPS:  # A kink nearby spoils a long step, but not a shorter one.
            misses.append(abs(gradient - self._at(index, step)[0]))
            if misses[-1] <= tolerance * self._scale:
                return misses[-1] / self._scale
        # A smooth curve bends less over a shorter step, and noise bends more. Only a kink bends the same.
        long, short = (self._at(index, step)[1] for step in _STEPS[:2])
        is_kink = abs(long - short) < 0.1 * abs(long) and abs(long) > 0.01 * misses[0]
        return None if is_kink else misses[0] / self._scale

    def _at(self, index: int, step: float) -> tuple[float, float]:
        """The slope, and the bend: by how much the slope on the right exceeds that on the left."""
        if (index, step) not in self._measured:
            original, sides = self._values.flat[index], []
            for signed in (step, -step):
                self._values.flat[index] = original + signed
                sides.append(float(np.sum(self._terms() - self._here)) / signed)
            self._values.flat[index] = original
            self._measured[index, step] = (sides[0] + sides[1]) / 2, sides[0] - sides[1]
        return self._measured[index, step]

"""Dynamic loss scaling (Micikevicius et al., 2018)."""

from dataclasses import dataclass


@dataclass
class LossScale:
    """A factor on the loss that lifts small gradients into float16's range; the update divides it out."""

    value: float = 2.0**15
    growth_interval: int = 2000
    finite_steps: int = 0  # Since the value last changed.

    def update(self, finite: bool) -> None:
        """An overflow halves the value, to 1 at least. `growth_interval` finite steps in a row double it."""
        if not finite:
            self.value = max(self.value / 2, 1.0)
            self.finite_steps = 0
            return
        self.finite_steps += 1
        if self.finite_steps >= self.growth_interval:
            self.value *= 2
            self.finite_steps = 0

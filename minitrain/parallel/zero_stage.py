"""What the four ZeRO stages have in common: a contract, and no code."""

from typing import Protocol

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.parallel.unit import Unit


class ZeroStage(Protocol):
    """Wraps one unit. A step calls these in order, forward and backward once for each micro-batch."""

    unit: Unit
    owned: slice  # The part of the unit's flat buffer that this rank updates.
    parameters: Array  # That part of the parameters, which the optimiser changes in place.
    gradients: Array  # That part of the gradients; after `before_update`, summed over all ranks.

    def zero_gradients(self) -> None: ...

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, Cache]: ...

    def backward(self, dy: Array | None, cache: Cache) -> Array | None: ...

    def before_update(self) -> None: ...

    def after_update(self) -> None:
        """Make what was written to `parameters` visible to the next forward pass, on every rank."""

"""The update of a sharded model. Each rank works on what it owns; only two scalars need the others."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from minitrain.comm.mesh import Mesh
from minitrain.nn.arrays import Array
from minitrain.nn.kernels.half import widen
from minitrain.nn.parameter import Parameter
from minitrain.optim import Optimizer
from minitrain.optim.ema import update_average
from minitrain.parallel.gradient_norm import largest_magnitude, sum_of_squares
from minitrain.parallel.sharded_model import ShardedModel
from minitrain.parallel.slicing import SplitParameter
from minitrain.parallel.state import UnitState
from minitrain.parallel.tied_weights import is_first_copy
from minitrain.parallel.unit import Unit


class ShardedOptimizer:
    """`l2` adds l2·½Σw² to the loss, over the weights that decay. `ema` is the average's decay, or 0."""

    def __init__(
        self, model: ShardedModel, rule: Optimizer, mesh: Mesh, *, l2: float = 0.0, ema: float = 0.0
    ) -> None:
        self.model = model
        self.rule = rule
        self.comm = mesh.world
        self.l2 = l2
        self.ema = ema
        names = (*rule.state_names, "ema") if ema else rule.state_names
        self.array_names = ("weights", *names)
        self.units = [
            UnitState(stage, names, mesh.data, partial(_counts, stage.unit, mesh))
            for stage in model.all_stages
        ]

    def publish(self) -> None:
        """Bring the master weights into use."""
        for unit in self.units:
            unit.publish()
        self.model.after_update()

    def penalty(self) -> float:
        """The L2 term of the loss."""

        def decaying() -> Iterator[Array]:
            for unit in self.units:
                yield from (unit.arrays["weights"][block] for block, decay in unit.blocks_to_count if decay)

        return self.l2 * sum_of_squares(decaying, self.comm) / 2

    def gradients_are_finite(self, loss_scale: float) -> bool:
        """The same answer on every rank, wherever the overflow was."""
        return math.isfinite(largest_magnitude(self._gradient_pieces(loss_scale), self.comm))

    def gradient_norm(self, loss_scale: float) -> float:
        return math.sqrt(sum_of_squares(lambda: self._gradient_pieces(loss_scale), self.comm))

    def update(self, *, lr: float, count: int, loss_scale: float = 1.0, clip: float = 1.0) -> None:
        for unit in self.units:
            for block, decay in unit.blocks:
                gradient = self._gradient(unit, block, decay, loss_scale)
                if clip != 1:
                    gradient = gradient * clip
                weights = unit.arrays["weights"][block]
                state = {name: unit.arrays[name][block] for name in self.rule.state_names}
                self.rule.update(weights, gradient, state, lr=lr, count=count, decay=decay)
                if self.ema:
                    update_average(unit.arrays["ema"][block], weights, self.ema)

    def owned_gradient(self, unit: UnitState, loss_scale: float) -> Array:
        """What the update is about to use, before clipping. Frozen parameters have zeros."""
        owned = np.zeros_like(unit.arrays["weights"])
        for block, decay in unit.blocks:
            owned[block] = self._gradient(unit, block, decay, loss_scale)
        return owned

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Run the model with the EMA in place of the weights."""
        self._swap_in_average()
        try:
            yield
        finally:
            self._swap_in_average()

    def _swap_in_average(self) -> None:
        for unit in self.units:
            weights, average = unit.arrays["weights"], unit.arrays["ema"]
            weights[...], average[...] = average, weights.copy()
        self.publish()

    def _gradient(self, unit: UnitState, block: slice, decay: bool, loss_scale: float) -> Array:
        """The loss's true gradient: at master precision, without the loss scale, with the L2 term."""
        gradient = widen(unit.stage.gradients[block])
        if loss_scale != 1:
            gradient = gradient / loss_scale
        if self.l2 and decay:
            gradient = gradient + self.l2 * unit.arrays["weights"][block]
        return gradient

    def _gradient_pieces(self, loss_scale: float) -> Iterator[Array]:
        for unit in self.units:
            for block, decay in unit.blocks_to_count:
                yield self._gradient(unit, block, decay, loss_scale)


def _counts(unit: Unit, mesh: Mesh, parameter: Parameter) -> bool:
    """In the norm and the L2 term, a tied parameter counts once, and so does one that is replicated."""
    return is_first_copy(unit) and (isinstance(parameter, SplitParameter) or mesh.tensor.rank == 0)

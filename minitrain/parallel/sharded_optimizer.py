"""The update of a sharded model. Each rank updates what it owns.

With an elementwise optimiser, only two scalars need the other ranks. For any other, the tensors are gathered.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np

from minitrain.comm.mesh import Mesh
from minitrain.nn.arrays import Array
from minitrain.nn.kernels.finite import is_finite
from minitrain.nn.kernels.half import widen
from minitrain.nn.parameter import Parameter
from minitrain.optim.ema import update_average
from minitrain.optim.optimizer import Rule
from minitrain.parallel.gradient_norm import sum_of_squares
from minitrain.parallel.sharded_model import ShardedModel
from minitrain.parallel.slicing import SplitParameter
from minitrain.parallel.state import UnitState
from minitrain.parallel.tied_weights import is_first_copy


class ShardedOptimizer:
    """`rules` gives each trained parameter, by name, its optimiser (such as Adam) and a factor on the rate.

    `l2` adds l2·½Σw² to the loss, over the weights that decay. `ema` is the average's decay, or 0.
    """

    def __init__(
        self, model: ShardedModel, rules: Mapping[str, Rule], mesh: Mesh, *, l2: float = 0.0, ema: float = 0.0
    ) -> None:
        self.model = model
        self.rules = rules
        self.mesh = mesh
        self.l2 = l2
        self.ema = ema
        self._world = mesh.world.with_own_counters()  # Scalars are no part of the model's traffic.
        self.states = [
            UnitState(wrapped, self.state_names, wrapped.unit.replicas or mesh.sharding)
            for wrapped in model.all_units + model.experts
        ]
        trained = [state for state in self.states if not state.zero_stage.unit.frozen]
        self._blocks = {
            state: list(state.blocks(state.zero_stage.owned, lambda p: (rules[p.name], p.decay)))
            for state in trained
        }
        self._owns_all = mesh.sharding.size == mesh.world.size and all(
            state.comm.size == mesh.world.size and len(state.weights) == state.layout.size
            for state in trained
        )
        # For sums over the model. Even where all ranks own everything, each value must be counted once.
        self._blocks_to_count = [
            (state, block, parameter.decay)
            for state in trained
            for block, parameter in state.blocks(
                state.layout.shard(state.comm.rank), partial(self._counted, state)
            )
        ]

    def state_names(self, name: str) -> tuple[str, ...]:
        """The arrays that are kept for a parameter besides its weights."""
        if name not in self.rules:
            return ()
        return (*self.rules[name].optimizer.state_names, *["ema"] * bool(self.ema))

    def update(self, *, lr: float, count: int, loss_scale: float = 1.0, clip: float = 1.0) -> None:
        for state, blocks in self._blocks.items():
            self._update_whole_tensors(state, lr, count, loss_scale, clip)
            for block, parameter in blocks:
                (optimizer, lr_scale), decay = self.rules[parameter.name], parameter.decay
                weights = state.weights[block]
                if optimizer.elementwise:
                    gradient = self._gradient(state, block, decay, loss_scale, clip)
                    arrays = {key: state.view(key, parameter.name, block) for key in optimizer.state_names}
                    optimizer.update(weights, gradient, arrays, lr=lr * lr_scale, count=count, decay=decay)
                if self.ema:
                    update_average(state.arrays["ema"][block], weights, self.ema)

    def _update_whole_tensors(
        self, state: UnitState, lr: float, count: int, loss_scale: float, clip: float
    ) -> None:
        """Every rank that owns some of a tensor updates all of it, to the same bits, and keeps its own part."""
        parameters = [p for p in state.layout.parameters if not self.rules[p.name].optimizer.elementwise]
        if not parameters:
            return
        gradients = state.gather(self.owned_gradient(state, loss_scale, clip), state.comm)
        needed = {key for p in parameters for key in self.rules[p.name].optimizer.state_names}
        gathered = {key: state.gather(state.owned(key), state.comm) for key in ("weights", *sorted(needed))}
        for parameter in parameters:
            if (name := parameter.name) not in state.parts:
                continue
            optimizer, lr_scale = self.rules[name]
            gradient = self._joined(parameter, gradients[name])
            weights = self._joined(parameter, gathered["weights"][name])
            arrays = {key: self._joined(parameter, gathered[key][name]) for key in optimizer.state_names}
            optimizer.update(weights, gradient, arrays, lr=lr * lr_scale, count=count, decay=parameter.decay)
            for key, tensor in {"weights": weights, **arrays}.items():
                share = parameter.share_of(tensor) if isinstance(parameter, SplitParameter) else tensor
                state.put(key, name, share)

    def publish(self, *, frozen_too: bool = False) -> None:
        """Bring the master weights into use."""
        for state in self.states if frozen_too else self._blocks:
            state.publish()
        self.model.after_update()

    def penalty(self) -> float:
        """The L2 term of the loss."""
        decaying = [state.weights[block] for state, block, decay in self._blocks_to_count if decay]
        return self.l2 * sum_of_squares(lambda: decaying, self._world) / 2

    def gradients_are_finite(self, loss_scale: float) -> bool:
        """The same answer on every rank, wherever the overflow was. In plain DDP each can see that by itself."""
        finite = all(
            is_finite(self._gradient(state, block, parameter.decay, loss_scale, clip=1))
            for state, blocks in self._blocks.items()
            for block, parameter in blocks
        )
        return finite if self._owns_all else bool(self._world.all_gather(np.array([finite])).all())

    def gradient_norm(self, loss_scale: float) -> float:
        return math.sqrt(sum_of_squares(lambda: self._gradient_pieces(loss_scale), self._world))

    def owned_gradient(self, state: UnitState, loss_scale: float, clip: float = 1.0) -> Array:
        """What the update is about to use. Frozen parameters have zeros."""
        owned = np.zeros_like(state.weights)
        for block, parameter in self._blocks.get(state, ()):
            owned[block] = self._gradient(state, block, parameter.decay, loss_scale, clip)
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
        for state in self._blocks:
            state.weights[...], state.arrays["ema"][...] = state.arrays["ema"], state.weights.copy()
        self.publish()

    def _gradient(self, state: UnitState, block: slice, decay: bool, loss_scale: float, clip: float) -> Array:
        """The loss's true gradient: at master precision, without the loss scale, with the L2 term. Times `clip`."""
        gradient = widen(state.zero_stage.gradients[block])
        if loss_scale != 1:
            gradient = gradient / loss_scale
        if self.l2 and decay:
            gradient = gradient + self.l2 * state.weights[block]
        return gradient if clip == 1 else gradient * clip

    def _gradient_pieces(self, loss_scale: float) -> Iterator[Array]:
        for state, block, decay in self._blocks_to_count:
            yield self._gradient(state, block, decay, loss_scale, clip=1)

    def _counted(self, state: UnitState, parameter: Parameter) -> bool | None:
        """Whether it decays, or None if another copy counts in its place: a tied one, or another tensor rank's."""
        is_first = isinstance(parameter, SplitParameter) or self.mesh.tensor.rank == 0
        return parameter.decay if is_first and is_first_copy(state.zero_stage.unit) else None

    def _joined(self, parameter: Parameter, share: Array) -> Array:
        """A tensor from all tensor-parallel ranks' shares. Collective."""
        return parameter.whole_of(share, self.mesh.tensor) if isinstance(parameter, SplitParameter) else share

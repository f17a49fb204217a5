"""Frozen weights have no gradient, so nothing is reduced or updated, and they have no optimiser state.

In fp32 a rank holds 4 bytes for each, not Adam's 16, and sends nothing. Only ZeRO-3 has anything left to shard:
it holds 4/N bytes, and gathers them for forward and for backward.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.containers import Wrapper
from minitrain.nn.forward_context import Context
from minitrain.nn.kernels.half import widen
from minitrain.parallel.unit import Unit


class Frozen:
    """Takes the place of the ZeRO stage, for a unit whose parameters are all frozen."""

    def __init__(self, unit: Unit, comm: Communicator, sharded: bool) -> None:
        self.unit = unit
        self.comm = comm
        self.owned = unit.layout.shard(comm.rank)
        self.whole_parameters = None if sharded else unit.whole_buffer("parameters")
        if self.whole_parameters is None:
            self.parameters = unit.shard_buffer("parameters")
        else:
            self.parameters = self.whole_parameters[self.owned]
            unit.attach_parameters(self.whole_parameters)
        self.gradients = np.empty(0, unit.dtype)
        # Built-in layers skip a frozen parameter's gradient, but a user's layer may still add to it. So `grad` has
        # the right shape, and all of its elements lie on one number that nobody reads.
        for parameter in unit.layout.parameters:
            ignored = widen(np.zeros(1, unit.dtype))
            parameter.grad = np.ndarray(
                parameter.shape, ignored.dtype, ignored, 0, (0,) * len(parameter.shape)
            )

    def after_load(self, comm: Communicator) -> None:
        """Each rank has loaded one shard; give every rank all of them, unless they stay sharded."""
        if self.whole_parameters is not None:
            comm.all_gather(self.parameters, out=self.whole_parameters)

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, Cache]:
        with self._gathered():
            return self.unit.forward(x, context)

    def backward(self, dy: Array | None, cache: Cache) -> Array | None:
        with self._gathered():
            return self.unit.backward(dy, cache)

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        if self.whole_parameters is None:
            self.unit.attach_parameters(self.comm.all_gather(self.parameters))
        yield
        if self.whole_parameters is None:
            self.unit.detach_parameters()

    def zero_gradients(self) -> None:
        """There are none."""

    def before_update(self) -> None:
        """There is nothing to sum."""

    def after_update(self) -> None:
        """Nothing has changed."""


class ForwardOnly(Wrapper):
    """Frozen layers with nothing before them that learns. They need no backward pass, and so keep no cache."""

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        return self.inner.forward(x, context)[0], None

    def backward(self, dy: Array, cache: Cache) -> Array:
        """Nobody reads dx, so any array will do."""
        return dy

"""The backward pass in two parts, for zero-bubble schedules: B finds dx, and W, some time later, finds dW.

For a Linear they are two separate products, dx = dy Wᵀ and dW = xᵀ dy, and only the first is awaited by another
rank. So B runs each Linear as if it were frozen and keeps its x and dy, and W runs it as if nobody needed dx. All
other weights, such as a norm's or an embedding's, get their gradients in B.
"""

import copy
from collections import Counter
from collections.abc import Callable
from functools import partial

from minitrain import nn
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.containers import Wrapper, rebuilt
from minitrain.nn.forward_context import Context
from minitrain.nn.hyperparameters import is_built_in
from minitrain.nn.layer import walk
from minitrain.nn.mixed_precision import Widened


class SplitBackward(Wrapper):
    """Around a unit's layers. Its backward is called twice with each cache: first for B, and then for W."""

    def __init__(self, inner: nn.Layer) -> None:
        self._postponed: list[Callable[[], object]] = []
        self._uses = Counter(id(member) for _, member in walk(inner, every_name=True))
        super().__init__(inner)
        holder = inner if isinstance(inner, Wrapper) else self  # Context parallelism wraps the unit too.
        holder.inner = self._with_late_weights(holder.inner)

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        y, cache = self.inner.forward(x, context)
        return y, {"B": cache}

    def backward(self, dy: Array, cache: Cache) -> Array:
        if "B" in cache:
            dx = self.inner.backward(dy, cache.pop("B"))
            cache["W"], self._postponed[:] = list(self._postponed), []
            return dx
        for weight_gradient in cache.pop("W"):
            weight_gradient()
        return dy  # Nobody reads it.

    def _with_late_weights(self, layer: nn.Layer) -> nn.Layer:
        core = layer.inner if isinstance(layer, Widened) else layer
        if isinstance(core, nn.Linear) and is_built_in(core):
            # A weight with several uses must get their gradients in the usual order.
            can_wait = self._uses[id(core.weight)] == 1 and not core.weight.frozen
            return _LateWeights(layer, self._postponed.append) if can_wait else layer
        if isinstance(layer, nn.Sequential | nn.Residual | nn.Recompute) and is_built_in(layer):
            return rebuilt(layer, lambda inner, _: self._with_late_weights(inner))
        return layer


class _LateWeights(Wrapper):
    """Around a Linear, at any precision."""

    def __init__(self, inner: nn.Layer, postpone: Callable[[Callable[[], object]], None]) -> None:
        super().__init__(inner)
        self._postpone = postpone
        self._trained = [parameter for parameter in inner.named_parameters().values() if not parameter.frozen]
        self._without_dx = _without_dx(inner).backward

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        return self.inner.forward(x, context)

    def backward(self, dy: Array, cache: Cache) -> Array:
        self._postpone(partial(self._without_dx, dy, cache))
        for parameter in self._trained:
            parameter.frozen = True
        dx = self.inner.backward(dy, cache)
        for parameter in self._trained:
            parameter.frozen = False
        return dx


def _without_dx(layer: nn.Layer) -> nn.Layer:
    if isinstance(layer, Widened):
        return rebuilt(layer, lambda inner, _: _without_dx(inner))
    layer = copy.copy(layer)
    layer.needs_input_gradient = False
    return layer

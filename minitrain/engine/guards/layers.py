"""A guard around users' own layers, for the mistakes that would otherwise train the wrong thing in silence."""

from typing import Any

import numpy as np

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.checks.layer_rules import OVERWRITTEN, BrokenRule, Rules, title
from minitrain.nn.containers import Chain, Sequential, Wrapper, rebuilt
from minitrain.nn.forward_context import Context
from minitrain.nn.hyperparameters import is_built_in
from minitrain.nn.layer import Layer, is_plain
from minitrain.nn.mixed_precision import Widened


def guarded(layer: Layer, needs_dx: bool = True) -> Layer:
    """The layer with a guard around each outermost part that is not minitrain's own."""
    if isinstance(layer, Chain) and is_plain(layer, Chain):
        layer = Sequential(*layer.links())
    if not _users_layers(layer):
        return layer
    if not is_built_in(layer):
        return LayerGuard(layer, needs_dx, copies=True)
    if isinstance(layer, Widened):  # What it widens is a copy already.
        return rebuilt(layer, lambda inner, _: LayerGuard(inner, needs_dx, copies=False))
    return rebuilt(layer, lambda inner, gives_dx: guarded(inner, needs_dx or not gives_dx))


class LayerGuard(Wrapper):
    """Hands the layer copies, since others still need x and dy, and holds it to the `Rules`."""

    def __init__(self, inner: Layer, needs_dx: bool, copies: bool) -> None:
        super().__init__(inner)
        self.needs_dx = needs_dx
        self.copies = copies
        self.rules = Rules(inner, _users_layers(inner))

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        y, cache, kept = self.rules.forward(lambda: self.inner.forward(self._private(x), context))
        about_x = (x.shape, x.dtype) if isinstance(x, np.ndarray) else None  # Users may pass several arrays.
        return y, (cache, about_x, kept)

    def backward(self, dy: Array, cache: Cache) -> Array:
        inner_cache, about_x, kept = cache
        for layer, key, array in kept:
            if vars(layer).get(key) is not array:
                raise BrokenRule(f"{title(layer, 'forward')} sets self.{key}, {OVERWRITTEN}")
        dx: Array = self.rules.backward(lambda: self.inner.backward(self._private(dy), inner_cache))
        if dx is None or (about_x and np.shape(dx) != about_x[0]):
            if about_x is None or (self.needs_dx and about_x[1].kind not in "iub"):
                self.rules.refuse_dx(dx)
            return np.broadcast_to(np.zeros((), getattr(dy, "dtype", about_x[1])), about_x[0])
        return dx

    def _private(self, value: Any) -> Any:
        return value.copy(order="K") if self.copies and isinstance(value, np.ndarray) else value


def _users_layers(layer: Layer) -> list[Layer]:
    return [inner for inner in layer.named_layers().values() if not is_built_in(inner)]

"""A guard around users' own layers, for the slips that would otherwise train the wrong thing in silence."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from minitrain.errors import UsageError
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.chain import Chain
from minitrain.nn.containers import Sequential, Wrapper
from minitrain.nn.hyperparameters import is_built_in
from minitrain.nn.layer import Context, Layer, is_plain
from minitrain.nn.mixed_precision import Widened


def checked(layer: Layer, needs_dx: bool = True) -> Layer:
    """The layer with a guard around each outermost part that is not minitrain's own."""
    if isinstance(layer, Chain) and is_plain(layer, Chain):
        layer = Sequential(*layer.links())
    foreign = [inner for inner in layer.named_layers().values() if not is_built_in(inner)]
    if not foreign:
        return layer
    label = f"{type(foreign[0]).__name__} {foreign[0].name}".strip()
    if not is_built_in(layer):
        return Checked(layer, label, needs_dx, _copied)
    layer = copy.copy(layer)
    if isinstance(layer, Widened):  # What it widens is a copy already.
        layer.inner = Checked(layer.inner, label, needs_dx, lambda value: value)
        return layer
    for key, value in vars(layer).items():
        if isinstance(value, Layer):
            setattr(layer, key, checked(value, needs_dx or not isinstance(layer, Wrapper)))
        elif key == "layers":
            needs = {name: needs_dx or place > 0 for place, name in enumerate(value)}
            setattr(layer, key, {name: checked(inner, needs[name]) for name, inner in value.items()})
    return layer


class Checked(Wrapper):
    """Hands the layer `private` copies, since others still need x and dy, and looks at what comes back."""

    def __init__(self, inner: Layer, label: str, needs_dx: bool, private: Callable[[Any], Any]) -> None:
        super().__init__(inner)
        self.label = label
        self.needs_dx = needs_dx
        self.private = private
        self.layers = [layer for layer in inner.named_layers().values() if not is_built_in(layer)]
        self.parameters = list(inner.named_parameters().values())

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        before = self._arrays("data")
        kept_before = _Kept(self.layers)
        result = self.inner.forward(self.private(x), context)
        if not isinstance(result, tuple | list) or len(result) != 2 or result[0] is None:
            found = "nothing" if result is None else f"a {type(result).__name__}"
            raise UsageError(
                f"the forward of layer {self.label} must return (y, cache), but returned {found}"
            )
        self._require_same("data", before, "only the optimiser may change it")
        return result[0], (
            result[1],
            (x.shape, x.dtype) if isinstance(x, np.ndarray) else None,
            _Kept(self.layers, kept_before),
        )

    def backward(self, dy: Array, cache: Cache) -> Array:
        inner_cache, about_x, kept = cache
        if key := kept.first_overwritten():
            raise UsageError(
                f"layer {self.label} keeps self.{key} from forward, and a later forward has overwritten it, as happens "
                "in a pipeline or to a layer that is used twice. Return it in the cache instead"
            )
        before = self._arrays("grad")
        dx = self.inner.backward(self.private(dy), inner_cache)
        self._require_same("grad", before, "add to it in place, with +=")
        if about_x is None:  # Layers of one's own may pass each other more than one array.
            fits = dx is not None
        else:
            shape, dtype = about_x
            fits = dx is not None and np.shape(dx) == shape
            if not fits and (dtype.kind in "iub" or not self.needs_dx):
                return np.broadcast_to(np.zeros((), getattr(dy, "dtype", dtype)), shape)
        if not fits:
            found = "nothing" if dx is None else f"shape {np.shape(dx)}"
            raise UsageError(
                f"the backward of layer {self.label} returned {found}, so the layers before it could not learn. "
                "Return dx, in the shape of x"
            )
        return dx

    def _arrays(self, attribute: str) -> list[Array]:
        return [getattr(parameter, attribute) for parameter in self.parameters]

    def _require_same(self, attribute: str, before: list[Array], advice: str) -> None:
        for parameter, array in zip(self.parameters, before, strict=True):
            if getattr(parameter, attribute) is not array:
                raise UsageError(
                    f"layer {self.label} replaced {parameter.name}.{attribute} with another array, which "
                    f"training would never see; {advice}"
                )


class _Kept:
    """The arrays that layers hold in attributes; of those, only the ones that are new `since` an earlier look."""

    def __init__(self, layers: list[Layer], since: "_Kept | None" = None) -> None:
        self.arrays = {
            (id(layer), key): (layer, value)
            for layer in layers
            for key, value in vars(layer).items()
            if isinstance(value, np.ndarray)
        }
        for place, (_, value) in since.arrays.items() if since else ():
            if place in self.arrays and self.arrays[place][1] is value:
                del self.arrays[place]

    def first_overwritten(self) -> str | None:
        return next(
            (key for (_, key), (layer, value) in self.arrays.items() if vars(layer).get(key) is not value),
            None,
        )


def _copied(value: Any) -> Any:
    return value.copy(order="K") if isinstance(value, np.ndarray) else value

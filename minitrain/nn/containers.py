"""Layers made of other layers."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.nn.layer import Layer, held, is_plain, members

T = TypeVar("T")


class Sequential(Layer):
    """Layers applied in turn. Positional ones are named 0, 1, 2, …; keyword ones by their keyword.

    `model.head` is the layer of that name, and `model.head = other` replaces it.
    """

    def __init__(self, *layers: Layer, **named_layers: Layer) -> None:
        self.layers = {str(index): layer for index, layer in enumerate(layers)} | named_layers
        for name, layer in self.layers.items():
            if not isinstance(layer, Layer):
                raise TypeError(f"layer {name} must be an instance of nn.Layer, not {layer!r}")

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = fₙ(… f₂(f₁(x))). The cache is the list of the layers' caches."""
        caches = []
        with context.one_pass() as context:
            for layer in self.layers.values():
                x, cache = layer.forward(x, context)
                caches.append(cache)
        return x, caches

    def backward(self, dy: Array, cache: Cache) -> Array:
        """The chain rule: each layer's dx is the dy of the layer before it."""
        for layer, layer_cache in zip(reversed(self.layers.values()), reversed(cache), strict=True):
            dy = layer.backward(dy, layer_cache)
        return dy

    def _members(self) -> Iterator[tuple[str, object]]:
        yield from self.layers.items()
        yield from ((key, member) for key, member in super()._members() if key != "layers")

    def __getattr__(self, name: str) -> Any:
        layers = vars(self).get("layers", {})
        if name not in layers:
            raise AttributeError(f"{type(self).__name__} has no {name}; its layers are {', '.join(layers)}")
        return layers[name]

    def __setattr__(self, name: str, value: Any) -> None:
        layers = vars(self).get("layers", {})
        if name in layers and not hasattr(Layer, name):
            if isinstance(value, Layer):
                vars(self).pop(name, None)
                name, value = "layers", layers | {name: value}
            elif type(self) is Sequential:  # A subclass may have a setting of the same name.
                raise TypeError(f"layer {name} must be an instance of nn.Layer, not {value!r}")
        elif isinstance(value, Layer) and self._would_never_run(value):
            raise AttributeError(
                f"there is no layer {name} to replace, only {', '.join(layers)}, so it would never run. "
                f"To add it at the end, set model.layers[{name!r}]"
            )
        super().__setattr__(name, value)

    def _would_never_run(self, layer: Layer) -> bool:
        is_built = "layers" in vars(self)
        return is_built and is_plain(self, Sequential) and layer not in self.named_layers().values()


class Chain(Layer):
    """Subclass this for a model whose inner layers run one after another, so that it can be cut into units.

    Keep the layers in attributes, lists or dicts, and write no passes. They run in the order in which they
    were assigned, unless `links` gives another.
    """

    def links(self) -> list[Layer]:
        return [member for _, member in members(self) if isinstance(member, Layer)]

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        return Sequential(*self.links()).forward(x, context)

    def backward(self, dy: Array, cache: Cache) -> Array:
        return Sequential(*self.links()).backward(dy, cache)


class Wrapper(Layer):
    """A layer that changes how another one runs, and never a name."""

    def __init__(self, inner: Layer) -> None:
        self.inner = inner

    def _members(self) -> Iterator[tuple[str, object]]:
        yield "", self.inner


class Recompute(Wrapper):
    """Keeps only the input, and runs the forward pass again during backward: less memory, more compute.

    Forward changes no state and its randomness is keyed by the context, so the second run has the same bits.
    """

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        before = context.snapshot()
        with context.one_pass() as context:
            y, _ = self.inner.forward(x, context)
        return y, (x, before)

    def backward(self, dy: Array, cache: Cache) -> Array:
        x, before = cache
        _, inner_cache = replay(self.inner, x, before)
        return self.inner.backward(dy, inner_cache)


def replay(layer: Layer, x: Array, context: Context) -> tuple[Array, Cache]:
    """A forward pass from the counts in `context.draws`, which stay as they are."""
    draws = dict(context.draws or {})
    result = layer.forward(x, replace(context, draws=draws))
    draws.clear()
    return result


def rebuilt(container: Layer, change: Callable[[Layer, bool], Layer]) -> Layer:
    """A copy that holds `change(layer, gives_dx)` for each of its layers.

    `gives_dx` says whether that layer's dx is the container's own, or goes on to another step inside it.
    """
    container = copy.copy(container)
    for key, value in vars(container).items():
        if isinstance(container, Sequential) and key == "layers":
            value = {name: change(layer, place == 0) for place, (name, layer) in enumerate(value.items())}
        else:
            value = map_layers(value, lambda layer: change(layer, isinstance(container, Wrapper)))
        vars(container)[key] = value
    return container


def map_layers(value: Any, change: Callable[[Layer], Layer]) -> Any:
    """`value` with `change(layer)` for each layer, also in lists, tuples and dicts, which are copied."""
    if isinstance(value, Layer):
        return change(value)
    if not any(isinstance(member, Layer) for _, member in held([("", value)])):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map_layers(item, change) for item in value)
    value = copy.copy(value)
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        value[key] = map_layers(value[key], change)
    return value


def recomputed_runs(layers: Sequence[T]) -> list[Sequence[T]]:
    """About √n runs of √n layers, which keeps the fewest activations alive (Chen et al., 2016)."""
    length = round(len(layers) ** 0.5)
    return [layers[start : start + length] for start in range(0, len(layers), length)]

"""Layers made of other layers."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.draws import one_pass, replay
from minitrain.nn.layer import Context, Layer

T = TypeVar("T")


class Sequential(Layer):
    """Layers applied in turn. Positional ones are named 0, 1, 2, …; keyword ones by their keyword."""

    def __init__(self, *layers: Layer, **named_layers: Layer) -> None:
        self.layers = {str(index): layer for index, layer in enumerate(layers)} | named_layers
        for name, layer in self.layers.items():
            if not isinstance(layer, Layer):
                raise TypeError(f"layer {name} must be an instance of nn.Layer, not {layer!r}")

    @one_pass
    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = fₙ(… f₂(f₁(x))). The cache is the list of the layers' caches."""
        caches = []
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
        yield from super()._members()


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

    @one_pass
    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        before = context.snapshot()
        y, _ = self.inner.forward(x, context)
        return y, (x, before)

    def backward(self, dy: Array, cache: Cache) -> Array:
        x, before = cache
        _, inner_cache = replay(self.inner, x, before)
        return self.inner.backward(dy, inner_cache)


def recomputed_runs(layers: Sequence[T]) -> list[Sequence[T]]:
    """About √n runs of √n layers, which keeps the fewest activations alive (Chen et al., 2016)."""
    length = round(len(layers) ** 0.5)
    return [layers[start : start + length] for start in range(0, len(layers), length)]

"""Store in 16 bits, compute in 32. Layers know nothing of it: a wrapper converts at their edges."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from minitrain.nn.activations import ReLU
from minitrain.nn.arrays import Array, Cache, DType
from minitrain.nn.containers import Recompute, Sequential, Wrapper
from minitrain.nn.half import is_half, narrow, widen
from minitrain.nn.layer import Context, Layer
from minitrain.nn.residual import Residual


class Widened(Wrapper):
    """Runs a layer in float32, between inputs, outputs, parameters and gradients that are kept in `dtype`."""

    def __init__(self, inner: Layer, dtype: DType) -> None:
        super().__init__(inner)
        self.dtype = dtype
        self.parameters = list(inner.named_parameters().values())

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        wide_x = widen(x)
        with self._wide("data"):
            wide_y, cache = self.inner.forward(wide_x, context)
        y = narrow(wide_y, self.dtype)
        # Where the layer kept its input or output, keep the 16-bit one. Statistics stay in float32.
        return y, _map_arrays(cache, lambda kept: x if kept is wide_x else y if kept is wide_y else kept)

    def backward(self, dy: Array, cache: Cache) -> Array:
        with self._wide("data"), self._wide("grad"):
            dx = self.inner.backward(widen(dy), _map_arrays(cache, widen))
        return narrow(dx, self.dtype)

    @contextmanager
    def _wide(self, attribute: str) -> Iterator[None]:
        """Lend the parameters a float32 copy of `data` or `grad`; what was added to a gradient is kept."""
        stored = [getattr(parameter, attribute) for parameter in self.parameters]
        for parameter, values in zip(self.parameters, stored, strict=True):
            setattr(parameter, attribute, widen(values))
        yield
        for parameter, values in zip(self.parameters, stored, strict=True):
            if attribute == "grad":
                values[...] = narrow(parameter.grad, self.dtype)
            setattr(parameter, attribute, values)


class _Residual(Residual):
    """The same sums, rounded the same way, through the quick conversions."""

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        through, branch_cache = self.branch.forward(x, context)
        around, shortcut_cache = self.shortcut.forward(x, context)
        return narrow(widen(through) + widen(around), through.dtype), (branch_cache, shortcut_cache)

    def backward(self, dy: Array, cache: Cache) -> Array:
        through, around = self.branch.backward(dy, cache[0]), self.shortcut.backward(dy, cache[1])
        return narrow(widen(through) + widen(around), through.dtype)


class _ReLU(Widened):
    """ReLU only keeps or drops values, so it can work on their bits and skip all five conversions."""

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        x = narrow(x, self.dtype)
        bits, minus_infinity = x.view(np.int16), np.array(-np.inf, self.dtype).view(np.int16)
        y = (bits * (bits > minus_infinity)).view(self.dtype)  # As integers, only negative numbers are lower.
        return y, y

    def backward(self, dy: Array, cache: Cache) -> Array:
        dx: Array = dy.view(np.int16) * (cache.view(np.int16) > 0)
        return dx.view(self.dtype)


def _map_arrays(cache: Cache, change: Callable[[Array], Array]) -> Cache:
    if type(cache) in (tuple, list):
        return type(cache)(_map_arrays(item, change) for item in cache)
    if type(cache) is dict:
        return {key: _map_arrays(item, change) for key, item in cache.items()}
    return change(cache) if isinstance(cache, np.ndarray) else cache


def with_storage(layer: Layer, dtype: DType) -> Layer:
    """A layer with the same parameters whose activations are kept in `dtype`, if that is a 16-bit one."""
    if not is_half(dtype):
        return layer
    layer = copy.copy(layer)
    if type(layer) is Sequential:
        layer.layers = {name: with_storage(inner, dtype) for name, inner in layer.layers.items()}
    elif type(layer) is Residual:
        return _Residual(with_storage(layer.branch, dtype), with_storage(layer.shortcut, dtype))
    elif type(layer) is ReLU:
        return _ReLU(layer, dtype)
    elif type(layer) is Recompute:
        layer.inner = with_storage(layer.inner, dtype)
    else:
        return Widened(layer, dtype)
    return layer

"""Store in 16 bits, compute in 32. Layers know nothing of it: a wrapper converts at their edges.

Every activation and gradient is rounded to 16 bits between two layers. A gradient that only goes on to the
next layer of a block need not be packed into 16 bits as well, and rounding alone is much quicker.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from minitrain.nn.activations import GELU, ReLU, SwiGLU
from minitrain.nn.arrays import Array, Cache, DType
from minitrain.nn.checks.tokens import require_unrounded
from minitrain.nn.containers import Chain, Recompute, Sequential, Wrapper, rebuilt
from minitrain.nn.embedding import Embedding
from minitrain.nn.forward_context import Context
from minitrain.nn.hyperparameters import is_built_in
from minitrain.nn.kernels.half import is_half, narrow, positive_part, rounded, where_positive, widen
from minitrain.nn.layer import Layer, is_plain
from minitrain.nn.residual import Residual

Rounding = Callable[[Array, DType], Array]  # `narrow` or `rounded`.


class Widened(Wrapper):
    """Runs a layer in float32, between inputs, outputs, parameters and gradients that are kept in `dtype`."""

    def __init__(self, inner: Layer, dtype: DType, round_dx: Rounding = narrow) -> None:
        super().__init__(inner)
        self.dtype = dtype
        self.round_dx = round_dx
        self.parameters = list(inner.named_parameters().values())

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        wide_x = widen(x)
        with self._wide("data"):
            wide_y, cache = self.inner.forward(wide_x, context)
        y = _stored(wide_y, self.dtype)
        # Where the layer kept its input or output, keep the 16-bit one. Statistics stay in float32.
        return y, _map_arrays(cache, lambda kept: x if kept is wide_x else y if kept is wide_y else kept)

    def backward(self, dy: Array, cache: Cache) -> Array:
        with self._wide("data"), self._wide("grad"):
            dx = self.inner.backward(_map_arrays(dy, widen), _map_arrays(cache, widen))
        return _stored(dx, self.dtype, self.round_dx)

    @contextmanager
    def _wide(self, attribute: str) -> Iterator[None]:
        """Lend the parameters a float32 copy of `data` or `grad`; what was added to a gradient is kept."""
        parameters = [p for p in self.parameters if attribute == "data" or not p.frozen]
        stored = [getattr(parameter, attribute) for parameter in parameters]
        lent = [widen(values) for values in stored]
        for parameter, wide in zip(parameters, lent, strict=True):
            setattr(parameter, attribute, wide)
        try:
            yield
        finally:
            for parameter, values, wide in zip(parameters, stored, lent, strict=True):
                if attribute == "grad":
                    if parameter.grad is not wide:
                        continue  # The layer replaced it. That is a fault, and must show as it does in float32.
                    values[...] = narrow(wide, self.dtype)
                setattr(parameter, attribute, values)


class _Residual(Residual):
    """NumPy's own sum of 16-bit floats gives the same bits, but is slow."""

    def __init__(self, paths: Layer, dtype: DType, round_dx: Rounding) -> None:
        vars(self).update(vars(paths))
        self.dtype = dtype
        self.round_dx = round_dx

    def add(self, a: Array, b: Array) -> Array:
        rounding = narrow if is_half(a.dtype) or is_half(b.dtype) else self.round_dx  # Only a dx is unpacked.
        return _stored(widen(a) + widen(b), self.dtype, rounding)


class _ReLU(Widened):
    """It only keeps or drops values, so it needs none of the five conversions."""

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        y = positive_part(narrow(x, self.dtype))
        return y, y

    def backward(self, dy: Array, cache: Cache) -> Array:
        dx = where_positive(cache, dy)
        return narrow(dx, self.dtype) if self.round_dx is narrow else dx


class _KeepsSlope(Widened):
    """Its cache is no statistic, but as large as its input."""

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        y, slope = super().forward(x, context)
        return y, narrow(slope, self.dtype)


class _Embedding(Widened):
    """A look-up computes nothing, so it reads the 16-bit table as it is."""

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        require_unrounded(x)
        return self.inner.forward(widen(x), context)


def _stored(x: Array, dtype: DType, rounding: Rounding = narrow) -> Array:
    """Floats are rounded. Integers, such as tokens, stay exact, and None is their gradient."""
    return x if x is None or x.dtype.kind in "iub" else rounding(x, dtype)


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
    # A user's layer may write to its dy, so it must get a packed one, which is widened into a copy.
    is_ours = all(map(is_built_in, layer.named_layers().values()))
    return _converted(layer, dtype, narrow, rounded if is_ours else narrow)


def _converted(layer: Layer, dtype: DType, round_dx: Rounding, within: Rounding) -> Layer:
    """`round_dx` is for the layer's own dx, and `within` for the gradients between its parts."""

    def convert(inner: Layer, gives_dx: bool) -> Layer:
        return _converted(inner, dtype, round_dx if gives_dx else within, within)

    if type(layer) is Recompute or (type(layer) is Sequential and (layer.layers or round_dx is within)):
        return rebuilt(layer, convert)
    if type(layer) is Residual:
        return _Residual(rebuilt(layer, convert), dtype, round_dx)
    if isinstance(layer, Chain) and is_plain(layer, Chain):
        return with_storage(Sequential(*layer.links()), dtype)
    kind = Embedding if isinstance(layer, Embedding) and is_built_in(layer) else type(layer)
    return _WRAPPERS.get(kind, Widened)(copy.copy(layer), dtype, round_dx)


_WRAPPERS: dict[type[Layer], type[Widened]] = {
    ReLU: _ReLU,
    GELU: _KeepsSlope,
    SwiGLU: _KeepsSlope,
    Embedding: _Embedding,
}

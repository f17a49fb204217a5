"""Make any layer right under context parallelism, where x holds only this rank's blocks of each window.

- Attention knows the ring, and runs as it is.
- A layer that treats each token alone runs once per block. Each block has a gradient of its own, and they are
  added in a fixed tree that goes on across the ranks. So the bits do not depend on which rank holds a block.
- Any other layer might mix tokens. It is given the whole window, which is always right but saves nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.engine.split_window import SplitWindow, has_tokens
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.containers import Wrapper, rebuilt
from minitrain.nn.forward_context import Context
from minitrain.nn.kernels.half import narrow, widen
from minitrain.nn.layer import members
from minitrain.parallel.tree_sum import local_tree_sum


class BlockGradients(Wrapper):
    """Around a unit's layers: one gradient buffer per block while backward runs, and their sum after it."""

    def __init__(self, inner: nn.Layer, own_blocks: int) -> None:
        self.own_blocks = own_blocks
        self.parameters = _trained(inner)
        self.buffers: dict[nn.Parameter, Array] = {}
        super().__init__(self._adapted(inner))

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        return self.inner.forward(x, context)

    def backward(self, dy: Array, cache: Cache) -> Array:
        if self.own_blocks > 1:
            self.buffers = {p: np.zeros((self.own_blocks, *p.shape), p.grad.dtype) for p in self.parameters}
        dx = self.inner.backward(dy, cache)
        while self.buffers:
            parameter, by_block = self.buffers.popitem()
            parameter.grad += local_tree_sum(list(by_block))
        return dx

    @contextmanager
    def of_block(self, block: int | None, parameters: list[nn.Parameter]) -> Iterator[None]:
        """Inside, gradients are added to this block's buffer. With None they are thrown away."""
        if block is not None and not self.buffers:  # A rank's only block needs no buffer of its own.
            yield
            return
        usual = {parameter: parameter.grad for parameter in parameters}
        for parameter, gradient in usual.items():
            buffer = np.zeros_like(gradient) if block is None else self.buffers[parameter][block]
            parameter.grad = buffer if buffer.dtype == gradient.dtype else widen(buffer)
        yield
        for parameter, gradient in usual.items():
            if block is not None and (buffers := self.buffers[parameter]).dtype != gradient.dtype:
                buffers[block] = narrow(parameter.grad, buffers.dtype)
            parameter.grad = gradient

    def _adapted(self, layer: nn.Layer) -> nn.Layer:
        if needs_whole_window(layer):
            return Gathered(layer, self.of_block)
        inside = layer.named_layers().values()
        if not any(needs_whole_window(inner) or _declares(inner, "uses_ring") for inner in inside):
            return PerBlock(layer, self.of_block) if self.own_blocks > 1 else layer
        return rebuilt(layer, lambda inner, _: self._adapted(inner))


class _OnBlocks(Wrapper):
    def __init__(self, inner: nn.Layer, gradients_of_block: Callable[..., Any]) -> None:
        super().__init__(inner)
        self.gradients_of_block = gradients_of_block
        self.parameters = _trained(inner)


class PerBlock(_OnBlocks):
    """Runs a layer on one block at a time, just as it would run on a rank that has only that block."""

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        window: SplitWindow = context.ring
        draws, results = dict(context.draws or {}), []
        for number, block in enumerate(window.blocks_of(x)):
            if context.draws is not None:  # All blocks are one use of the layer, with one key.
                context.draws.clear()
                context.draws.update(draws)
            results.append(self.inner.forward(block, window.block_context(number, context)))
        return np.concatenate([y for y, _ in results], axis=1), ([cache for _, cache in results], window)

    def backward(self, dy: Array, cache: Cache) -> Array:
        (caches, window), dxs = cache, []
        for number, block in enumerate([None] * len(caches) if dy is None else window.blocks_of(dy)):
            with self.gradients_of_block(number, self.parameters):
                dxs.append(self.inner.backward(block, caches[number]))
        return dxs[0] if dxs[0] is None else np.concatenate(dxs, axis=1)  # Tokens may have no dx.


class OfBlock(_OnBlocks):
    """For a layer that is only ever given tokens of one `block`, as an expert is."""

    def __init__(self, inner: nn.Layer, block: int, gradients: BlockGradients) -> None:
        super().__init__(inner, gradients.of_block)
        self.block = block

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        return self.inner.forward(x, context)

    def backward(self, dy: Array, cache: Cache) -> Array:
        with self.gradients_of_block(self.block, self.parameters):
            return self.inner.backward(dy, cache)


class Gathered(_OnBlocks):
    """Every rank runs the layer on the whole window, and keeps its own tokens of the result."""

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        window: SplitWindow = context.ring
        y, cache = self.inner.forward(window.gather(x), window.whole_context(context))
        if not has_tokens(y) or y.shape[1] != window.window:
            raise UsageError(
                f"context parallelism needs every layer to give (examples, {window.window} tokens, features), "
                f"but layer {_label(self.inner)} gave {np.shape(y)}"
            )
        return window.own_tokens(y), (cache, window)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """Every rank finds the weights' whole gradient, so only the first one's counts."""
        inner_cache, window = cache
        with self.gradients_of_block(0 if window.group.rank == 0 else None, self.parameters):
            dx = self.inner.backward(dy if dy is None else window.gather(dy), inner_cache)
        own: Array = dx if dx is None else window.own_tokens(dx)
        return own


def needs_whole_window(layer: nn.Layer) -> bool:
    """Whether the layer's own code might mix tokens. The layers inside it are judged by themselves."""
    if isinstance(layer, Wrapper) and _is_ours(type(layer).forward):
        return needs_whole_window(layer.inner)
    if isinstance(layer, nn.Sequential | nn.Residual) and _is_ours(type(layer).forward):
        return False
    if _declares(layer, "uses_ring"):
        return False
    if layer.named_buffers() or not (_declares(layer, "is_tokenwise") or _declares(layer, "is_elementwise")):
        return True
    # Around attention it cannot run per block, so weights of its own would have no gradient per block.
    has_weights = any(isinstance(member, nn.Parameter) for _, member in members(layer))
    inside = [inner for inner in layer.named_layers().values() if inner is not layer]
    return has_weights and any(needs_whole_window(inner) or _declares(inner, "uses_ring") for inner in inside)


def given_whole_window(layer: nn.Layer) -> Iterator[str]:
    """The outermost layers that will be `Gathered`."""
    if needs_whole_window(layer):
        yield _label(layer)
    else:
        for inner in dict.fromkeys(member for _, member in members(layer)):
            yield from given_whole_window(inner) if isinstance(inner, nn.Layer) else ()


def _label(layer: nn.Layer) -> str:
    while isinstance(layer, Wrapper):
        layer = layer.inner
    return f"{layer.name} ({type(layer).__name__})".strip()


def _declares(layer: nn.Layer, flag: str) -> bool:
    """A user's subclass with a `forward` of its own does not inherit what its parent promised."""
    for attributes in map(vars, (layer, *type(layer).__mro__)):
        if flag in attributes:
            return bool(attributes[flag])
        if "forward" in attributes and not _is_ours(attributes["forward"]):
            break
    return False


def _is_ours(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("minitrain.")


def _trained(layer: nn.Layer) -> list[nn.Parameter]:
    return [parameter for parameter in layer.named_parameters().values() if not parameter.frozen]

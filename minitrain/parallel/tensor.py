"""Tensor parallelism (Shoeybi et al., 2019): T ranks split each weight matrix, and so hold Ψ/T of the parameters.

Split one matrix by columns and the next by rows. Between them a rank has only its own features, and needs no
others, so the pair costs one all-reduce of the activations in forward, and one in backward.

Every weight is cut into S slices, and a rank holds S/T of them. Each slice is a product of its own, and their
sum has a fixed order, so the bits depend on S and not on T. Until they are split, both layers are a plain Linear.
"""

import numpy as np

from minitrain import nn
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.nn.layer import as_floats, unused_gradient
from minitrain.parallel.slicing import Slicing, SplitParameter, cut, joined
from minitrain.parallel.tree_sum import tree_sum


class ColumnParallelLinear(nn.Linear):
    """Each rank computes some of the output's features. They are gathered, unless a row-parallel layer follows."""

    slicing: Slicing | None = None

    def split(self, slicing: Slicing, *, gather: bool, parts: int = 1) -> None:
        self.slicing, self.gather, self.parts = slicing, gather, parts
        self.weight = SplitParameter(self.weight, slicing, axis=1, parts=parts)
        self.bias = self.bias and SplitParameter(self.bias, slicing, axis=0, parts=parts)

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = [x W₁ | x W₂ | …] + b over this rank's slices Wₛ (in, out/S). Every rank has all of x."""
        if self.slicing is None:
            return super().forward(x, context)
        x = as_floats(x, self.weight)
        y = joined([as_rows(x) @ w for w in self._slices(self.weight.data)], parts=self.parts)
        if self.bias is not None:
            y += self.bias.data
        y = y.reshape(*x.shape[:-1], -1)
        return self.slicing.gather(y) if self.gather else y, x

    def backward(self, dy: Array, cache: Cache) -> Array:
        """dWₛ = xᵀ dyₛ and dbₛ = Σₙ dyₛ need no other rank. Every slice used x, so dx = Σₛ dyₛ Wₛᵀ over all ranks."""
        if self.slicing is None:
            return super().backward(dy, cache)
        x = cache
        dys = self._slices(as_rows(self.slicing.own(dy) if self.gather else dy))
        if not self.weight.frozen:
            self.weight.grad += joined([as_rows(x).T @ d for d in dys], parts=self.parts)
        if self.bias is not None and not self.bias.frozen:
            self.bias.grad += joined([d.sum(axis=0) for d in dys], parts=self.parts)
        if not self.needs_input_gradient:
            return unused_gradient(x)
        terms = [d @ w.T for d, w in zip(dys, self._slices(self.weight.data), strict=True)]
        return tree_sum(terms, self.slicing.group).reshape(x.shape)

    def _slices(self, share: Array) -> list[Array]:
        assert self.slicing is not None
        return cut(share, self.slicing.each, parts=self.parts)


class RowParallelLinear(nn.Linear):
    """Each rank reads some of the input's features: those it has, or else its share of a whole input."""

    slicing: Slicing | None = None

    def split(self, slicing: Slicing, *, gather: bool) -> None:
        self.slicing, self.gather = slicing, gather
        self.weight = SplitParameter(self.weight, slicing, axis=0)

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = Σₛ xₛ Wₛ + b over all ranks' slices Wₛ (in/S, out). Every rank has all of b, and adds it last."""
        if self.slicing is None:
            return super().forward(x, context)
        x = as_floats(self.slicing.own(x) if self.gather else x, self.weight)
        xs, ws = cut(as_rows(x), self.slicing.each), np.split(self.weight.data, self.slicing.each)
        y = tree_sum([part @ w for part, w in zip(xs, ws, strict=True)], self.slicing.group)
        if self.bias is not None:
            y += self.bias.data
        return y.reshape(*x.shape[:-1], -1), x

    def backward(self, dy: Array, cache: Cache) -> Array:
        """Every rank has all of dy, so dWₛ = xₛᵀ dy, db = Σₙ dy and dxₛ = dy Wₛᵀ need no other."""
        if self.slicing is None:
            return super().backward(dy, cache)
        x, dy, each = cache, as_rows(dy), self.slicing.each
        if not self.weight.frozen:
            for part, gradient in zip(cut(as_rows(x), each), np.split(self.weight.grad, each), strict=True):
                gradient += part.T @ dy
        if self.bias is not None and not self.bias.frozen:
            self.bias.grad += dy.sum(axis=0)
        if not self.needs_input_gradient:
            return unused_gradient(x)
        dx = joined([dy @ w.T for w in np.split(self.weight.data, each)]).reshape(x.shape)
        return self.slicing.gather(dx) if self.gather else dx


def as_rows(x: Array) -> Array:
    return np.ascontiguousarray(x.reshape(-1, x.shape[-1]))

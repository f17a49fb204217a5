"""The two ends of a language model, split by vocabulary: each tensor-parallel rank holds V/T rows of the embedding.

The logits are the largest activation of all, N·L·V values. They stay split, also in the loss.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.checks.tokens import IGNORED, token_ids, token_targets
from minitrain.nn.forward_context import Context
from minitrain.nn.layer import unused_gradient
from minitrain.parallel.slicing import SplitParameter, cut, joined
from minitrain.parallel.tensor import as_rows
from minitrain.parallel.tree_sum import tree_sum


class SplitEmbedding(nn.Embedding):
    weight: SplitParameter

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """A rank looks up the tokens that it holds, and gives zeros for the rest; the ranks' sum has every row."""
        rows, mine = _own_rows(self.weight, token_ids(x, self.weight.whole.shape[0]))
        y = np.zeros((*x.shape, self.weight.shape[1]), self.weight.data.dtype)
        y[mine] = self.weight.data[rows[mine]]
        return self.weight.slicing.group.all_reduce(y, out=y), (rows, mine)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """dW[v] = Σ dy over the places of token v, for this rank's tokens. Tokens have no gradient."""
        rows, mine = cache
        super().backward(dy[mine], rows[mine])
        return unused_gradient(rows)


class SplitUnembedding(nn.Unembedding):
    weight: SplitParameter

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """This rank's logits [x W₁ᵀ | x W₂ᵀ | …], for its slices Wₛ (V/S, C)."""
        y = joined([as_rows(x) @ w.T for w in np.split(self.weight.data, self.weight.slicing.each)])
        return y.reshape(*x.shape[:-1], -1), x

    def backward(self, dy: Array, cache: Cache) -> Array:
        """As in a column-parallel layer: dWₛ = dyₛᵀ x, and dx = Σₛ dyₛ Wₛ over all ranks."""
        x, slicing = cache, self.weight.slicing
        dys = cut(as_rows(dy), slicing.each)
        if not self.weight.frozen:
            for d, gradient in zip(dys, np.split(self.weight.grad, slicing.each), strict=True):
                gradient += d.T @ as_rows(x)
        terms = [d @ w for d, w in zip(dys, np.split(self.weight.data, slicing.each), strict=True)]
        return tree_sum(terms, slicing.group).reshape(x.shape)


@dataclass(frozen=True)
class SplitLogits:
    """This rank's `share` (N, L, V/T) of the logits. As an array, it is all of them; that is a collective."""

    share: Array
    weight: SplitParameter

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.share.shape[:-1], self.weight.whole.shape[0]

    def __len__(self) -> int:
        return len(self.share)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.ascontiguousarray(self.weight.slicing.gather(self.share)[..., : self.shape[-1]], dtype)

    def masked(self) -> Array:
        """The vocabulary's padding has logits of −∞, and so no probability and no gradient."""
        tokens = np.arange(self.weight.shape[0]) + self.weight.slicing.rank * self.weight.shape[0]
        return np.where(tokens < self.shape[-1], self.share, -np.inf)

    def argmax(self, axis: int = -1) -> Array:
        """Along the vocabulary; the first of equals, as NumPy's."""
        logits, slicing = self.masked(), self.weight.slicing
        largest = logits.max(axis=-1)
        tokens = logits.argmax(axis=-1) + slicing.rank * self.weight.shape[0]
        tokens[largest != slicing.group.all_reduce(largest, op="max")] = self.shape[-1]
        return slicing.group.all_reduce(tokens.astype(np.int32), op="min")

    def cross_entropy(self, targets: Array) -> tuple[Array, "SplitLogits"]:
        """With m = max z and Z = Σ exp(z − m), both over all ranks' logits z:

        losses[n] = meanₗ (log Z − (z − m)[target])      (N,)
        dz        = (exp(z − m)/Z − onehot(target)) / L    this rank's (N, L, V/T)

        So a position needs only three numbers from the other ranks: m, Z and the target's logit.
        """
        slicing, z = self.weight.slicing, self.masked()
        rows, mine = _own_rows(self.weight, targets)
        at_targets = (*np.nonzero(mine), rows[mine])
        z -= slicing.group.all_reduce(z.max(axis=-1, keepdims=True), op="max")
        picked = np.zeros(mine.shape, z.dtype)
        picked[mine] = z[at_targets]
        picked = slicing.group.all_reduce(picked)  # All terms but one are zero, so any order will do.
        dz = np.exp(z, out=z)
        total = tree_sum([part.sum(axis=-1) for part in np.split(dz, slicing.each, axis=-1)], slicing.group)
        length = mine.shape[-1]
        dz /= total[..., None] * length
        dz[at_targets] -= 1 / length
        dz[targets == IGNORED] = 0
        return np.where(targets == IGNORED, 0, np.log(total) - picked).mean(axis=-1), SplitLogits(
            dz, self.weight
        )


def split_cross_entropy(logits: Any, targets: Array) -> tuple[Array, Any]:
    """`nn.token_cross_entropy` that can do without whole logits."""
    if isinstance(logits, np.ndarray):
        return nn.token_cross_entropy(logits, targets)
    losses, dlogits = logits.cross_entropy(token_targets(targets, np.broadcast_to(0.0, logits.shape)))
    return losses, dlogits


def _own_rows(weight: SplitParameter, tokens: Array) -> tuple[Array, Array]:
    """Each token's row in this rank's share, and whether it lies there at all."""
    rows = tokens.astype(np.int64) - weight.slicing.rank * weight.shape[0]
    return rows, (rows >= 0) & (rows < weight.shape[0])

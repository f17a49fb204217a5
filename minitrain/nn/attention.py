"""Causal multi-head attention (Vaswani et al., 2017): each token reads from itself and those before it."""

import numpy as np

from minitrain.nn import tiled_attention
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.checks.tokens import require_heads
from minitrain.nn.forward_context import Context
from minitrain.nn.hyperparameters import plain
from minitrain.nn.kernels.channels import row_dot, row_max, row_sum
from minitrain.nn.layer import Layer, SplitRule
from minitrain.randomness import uniform_at


class CausalAttention(Layer):
    """(N, L, 3C) as [Q | K | V] → (N, L, C). It has no weights: a `Linear` on each side holds them.

    Q, K and V are each cut into H heads of D = C/H columns. Heads never mix, so a copy with fewer `heads`
    and a later `first_head` gives the very bits of those heads.
    """

    uses_ring = True  # It can work on a part of its window; see parallel/context.py.

    def __init__(self, heads: int, *, dropout: float = 0.0) -> None:
        if heads < 1:
            raise ValueError(f"attention needs at least one head, not {heads}")
        if not 0 <= dropout < 1:
            raise ValueError(f"the dropout rate must be at least 0 and below 1, not {dropout}")
        self.heads = plain(heads)
        self.dropout = plain(dropout)
        self.first_head = 0

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """Cut x into heads, attend in each, and put their outputs side by side."""
        require_heads(x, self.heads)
        q, k, v = np.split(split_heads(x, 3 * self.heads), 3, axis=1)
        y, cache = self.attend(q, k, v, context)
        return y, (x, cache)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """dx = [dQ | dK | dV]."""
        x, cache = cache
        q, k, v = np.split(split_heads(x, 3 * self.heads), 3, axis=1)
        gradients = self.attend_backward(dy, q, k, v, cache)
        return merge_heads(np.concatenate(gradients, axis=1))

    def attend(self, q: Array, k: Array, v: Array, context: Context) -> tuple[Array, Cache]:
        """For each example and head, with Q, K and V (L, D):

        S = Q Kᵀ / √D, and −∞ above the diagonal     (L, L)
        P = softmax of each row of S                 (L, L)
        A = P · keep / (1 − dropout)                 (L, L), or P if `keep` is None
        Y = A V                                      (L, D)

        q is (N, H, L, D), as are k and v unless heads share them. y is (N, L, H·D). The cache is (P, keep).
        """
        examples, _, length, depth = q.shape
        if context.kv_cache is not None:
            k, v = context.kv_cache.extend(context.use(self.name), k, v, context.places)
        if tiled_attention.is_needed(length, context):  # The same result for long windows, without storing P.
            return tiled_attention.attend(q, k, v, context, self)
        p = regroup(regroup(q * depth**-0.5, like=k) @ k.swapaxes(2, 3), like=q)
        p += np.where(visible(length, context), 0, -np.inf).astype(p.dtype)
        p -= row_max(p)
        np.exp(p, out=p)
        p /= row_sum(p)
        keep = self.keep(examples, length, context)
        y = regroup(regroup(self.drop(p, keep), like=v) @ v, like=q)
        return merge_heads(y), (p, keep)

    def attend_backward(self, dy: Array, q: Array, k: Array, v: Array, cache: Cache) -> tuple[Array, ...]:
        """(dq, dk, dv). For each example and head, last line of `attend` first:

        dV = Aᵀ dY                                       (L, D)
        dP = (dY Vᵀ) · keep / (1 − dropout)              (L, L)
        dS = P · (dP − Σⱼ P·dP), the sum along a row     (L, L), as ∂Pᵢ/∂Sⱼ = Pᵢ(δᵢⱼ − Pⱼ)
        dQ = dS K / √D                                   (L, D)
        dK = dSᵀ Q / √D                                  (L, D)

        P is 0 above the diagonal, and so is dS: the mask needs no step of its own.
        """
        if tiled_attention.is_tiled(cache):
            return tiled_attention.attend_backward(dy, q, k, v, cache)
        p, keep = cache
        dy, p, scale = regroup(split_heads(dy, self.heads), like=k), regroup(p, like=k), q.shape[3] ** -0.5
        keep = None if keep is None else regroup(keep, like=k)
        dv = self.drop(p, keep).swapaxes(2, 3) @ dy
        ds = self.drop(dy @ v.swapaxes(2, 3), keep)
        ds -= row_dot(p, ds)
        ds *= p
        dq = ds @ k * scale
        dk = ds.swapaxes(2, 3) @ regroup(q, like=k) * scale
        return regroup(dq, like=q), dk, dv

    def split_rule(self) -> SplitRule:
        return SplitRule(groups=self.heads, parts=3)

    def keep_groups(self, first: int, count: int) -> None:
        self.first_head, self.heads = first, count

    def keep(self, examples: int, length: int, context: Context) -> Array | None:
        """The dropout mask (N, H, L, L), keyed by example and head, or None if nothing is dropped."""
        if not context.training or self.dropout == 0:
            return None
        indices = np.arange(examples) if context.indices is None else context.indices
        key = context.draw(self.name)
        places = np.arange(length) if context.places is None else context.places
        entries = places[:, None] * (context.window or length) + places
        masks = [
            uniform_at(indices, entries, "attention", head, *key) >= self.dropout
            for head in range(self.first_head, self.first_head + self.heads)
        ]
        return np.stack(masks, axis=1)

    def drop(self, values: Array, keep: Array | None) -> Array:
        return values if keep is None else values * keep / (1 - self.dropout)


def visible(length: int, context: Context) -> Array:
    """Which keys (columns) each query (row) reads: from the start of its document, up to itself."""
    places = np.arange(length) if context.places is None else context.places
    keys = places if context.kv_cache is None else np.arange(places[-1] + 1)
    mask: Array = keys <= places[:, None]
    if context.documents is not None and context.positions is not None:
        starts = places - context.positions
        mask = mask & (keys >= starts[:, None, :, None])  # (N, 1, L, L): all heads alike.
    return mask


def regroup(x: Array, *, like: Array) -> Array:
    """(N, H, L, …) ↔ (N, G, L·H/G, …), to as many heads as `like` has. In multi-head attention, G = H.

    Heads that share their keys and values act as one head with more queries, so K and V need no copies.
    """
    examples, heads, rows, columns = x.shape
    return x.reshape(examples, like.shape[1], heads * rows // like.shape[1], columns)


def split_heads(x: Array, heads: int) -> Array:
    """(N, L, H·D) → (N, H, L, D). A copy, so that a head lies in memory alike whatever its neighbours."""
    examples, length, width = x.shape
    return x.reshape(examples, length, heads, width // heads).swapaxes(1, 2).copy()


def merge_heads(x: Array) -> Array:
    """(N, H, L, D) → (N, L, H·D)."""
    examples, heads, length, depth = x.shape
    return x.swapaxes(1, 2).reshape(examples, length, heads * depth)

"""Attention in tiles, as in FlashAttention (Dao et al., 2022): its memory grows with L, and not with L².

Plain attention keeps all L × L probabilities for backward. Here only one tile of scores exists at a time. A
softmax needs its whole row, so each query carries a running maximum and sum from tile to tile. Forward keeps one
number per query, the log-sum-exp, from which backward makes each tile's probabilities again. That costs one more
product, but the tiles above the diagonal, nearly half of all, are never computed.

Queries are (N, H, L, D). Keys and values are (N, G, L, D), and H/G query heads share each of their G heads.
"""

from dataclasses import dataclass

import numpy as np

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.nn.kernels.channels import row_dot, row_max, row_sum
from minitrain.nn.kernels.tiles import Heads, Masks, Tile, Tiles, masks_of

LONGEST_PLAIN = 256  # Tokens. Up to this length, tiles save little memory and no time.


class RunningSoftmax:
    """Y = softmax(Q Kᵀ) V, for keys and values that arrive a few at a time."""

    def __init__(self, q: Array) -> None:
        self.q = q
        # Not −∞, which would give −∞ − (−∞) for a query that may see none of the first keys.
        self.largest = np.full((*q.shape[:3], 1), np.finfo(q.dtype).min)
        self.total = np.zeros_like(self.largest)
        self.weighted = np.zeros_like(q)

    def add(self, k: Array, v: Array, tiles: Tiles) -> None:
        """Each query has m, its largest score so far; ℓ = Σ exp(S − m); and W = Σ exp(S − m) V. For a tile:

        m′ = max(m, max S)
        ℓ′ = ℓ · exp(m − m′) + Σ exp(S − m′)
        W′ = W · exp(m − m′) + exp(S − m′) V     with dropout on this exp(S − m′) alone
        """
        for tile in tiles:
            rows, p = tile.queries, _scores(self.q, k, tile)
            largest = np.maximum(self.largest[rows], row_max(p))
            correction = np.exp(self.largest[rows] - largest)
            p -= largest
            np.exp(p, out=p)
            self.largest[rows] = largest
            self.total[rows] = self.total[rows] * correction + row_sum(p)
            self.weighted[rows] = self.weighted[rows] * correction + tile.drop(p) @ v[tile.keys]

    def result(self) -> tuple[Array, Array]:
        """Y = W / ℓ, and the log-sum-exp m + log ℓ, which is (N, H, L, 1)."""
        return self.weighted / self.total, self.largest + np.log(self.total)


class RunningGradient:
    """The backward pass of `RunningSoftmax`. It collects `dq`, and adds to the dK and dV that it is given."""

    def __init__(self, dy: Array, q: Array, y: Array, log_sum_exp: Array) -> None:
        self.dy, self.q, self.log_sum_exp = dy, q, log_sum_exp
        # The softmax's gradient needs Σⱼ P·dP over a whole row, which no tile has. It equals dY · Y.
        self.row_total = row_dot(dy, y)
        self.dq = np.zeros_like(q)

    def add(self, k: Array, v: Array, dk: Array, dv: Array, tiles: Tiles) -> None:
        """The equations of attention.py, one tile at a time, with P = exp(S − log-sum-exp)."""
        for tile in tiles:
            rows, columns, p = tile.queries, tile.keys, _scores(self.q, k, tile)
            p -= self.log_sum_exp[rows]
            np.exp(p, out=p)
            dv[columns] += tile.drop(p).swapaxes(1, 2) @ self.dy[rows]
            ds = tile.drop(self.dy[rows] @ v[columns].swapaxes(1, 2))
            ds -= self.row_total[rows]
            ds *= p
            self.dq[rows] += ds @ k[columns]
            dk[columns] += ds.swapaxes(1, 2) @ self.q[rows]


@dataclass(frozen=True)
class NoRing:
    """All keys and values are on this rank. The `Ring` of parallel/context.py has the same two passes."""

    query_places: Array
    key_places: Array

    def forward(self, q: Array, k: Array, v: Array, masks: Masks) -> tuple[Array, Array]:
        softmax = RunningSoftmax(q)
        softmax.add(k, v, masks.tiles(self.query_places, self.key_places))
        return softmax.result()

    def backward(
        self, dy: Array, q: Array, k: Array, v: Array, y: Array, log_sum_exp: Array, masks: Masks
    ) -> tuple[Array, Array, Array]:
        gradient, dk, dv = RunningGradient(dy, q, y, log_sum_exp), np.zeros_like(k), np.zeros_like(v)
        gradient.add(k, v, dk, dv, masks.tiles(self.query_places, self.key_places))
        return gradient.dq, dk, dv


def is_needed(length: int, context: Context) -> bool:
    return length > LONGEST_PLAIN or context.ring is not None


def is_tiled(cache: Cache) -> bool:
    return isinstance(cache[-1], Masks)


def attend(q: Array, k: Array, v: Array, context: Context, layer: Heads) -> tuple[Array, Cache]:
    """softmax(Q Kᵀ / √D) V, with the heads side by side: (N, L, H·D). The next layer keeps that array anyway."""
    examples, heads, length, depth = q.shape
    places = np.arange(length) if context.places is None else context.places
    masks = masks_of(layer, context, examples, k.shape[1], places)
    passes = context.ring or NoRing(places, places if context.kv_cache is None else np.arange(k.shape[2]))
    y, log_sum_exp = passes.forward(q * depth**-0.5, k, v, masks)
    y = y.swapaxes(1, 2).reshape(examples, length, heads * depth)
    return y, (y, log_sum_exp, passes, masks)


def attend_backward(dy: Array, q: Array, k: Array, v: Array, cache: Cache) -> tuple[Array, Array, Array]:
    """dQ, dK and dV, from dy (N, L, H·D)."""
    y, log_sum_exp, passes, masks = cache
    examples, heads, length, depth = q.shape
    dy, y = (each.reshape(examples, length, heads, depth).swapaxes(1, 2).copy() for each in (dy, y))
    dq, dk, dv = passes.backward(dy, q * depth**-0.5, k, v, y, log_sum_exp, masks)
    return dq * depth**-0.5, dk, dv


def _scores(q: Array, k: Array, tile: Tile) -> Array:
    scores: Array = q[tile.queries] @ k[tile.keys].swapaxes(1, 2)
    if tile.hidden is not None:
        np.copyto(scores, -np.inf, where=tile.hidden)
    return scores

"""Grouped-query attention (Ainslie et al., 2023) with rotary positions: the attention of Llama.

The H heads form G groups, and a group's heads share one key and one value per token. That makes the key-value
cache H/G times smaller. The attention itself is that of attention.py.
"""

import numpy as np

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.attention import CausalAttention, merge_heads, split_heads
from minitrain.nn.checks.tokens import require_grouped_heads
from minitrain.nn.hyperparameters import plain
from minitrain.nn.layer import Context, SplitRule
from minitrain.nn.rotary import Scaling, frequencies, rotate


class GroupedQueryAttention(CausalAttention):
    """(N, L, (H + 2G)·D) → (N, L, H·D), with G = `kv_heads`. `theta` and `scaling` set the rotary frequencies.

    The input's columns go group by group, each as [its H/G queries | its key | its value], as in Megatron.
    So an equal share of the columns is a set of whole groups, which a tensor-parallel rank can run alone.
    """

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        *,
        theta: float = 10_000.0,
        scaling: Scaling | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(heads, dropout=dropout)
        if kv_heads < 1 or heads % kv_heads:
            raise ValueError(f"the {heads} heads cannot share {kv_heads} key-value heads equally")
        if not theta > 0:
            raise ValueError(f"the rotary theta must be above 0, not {theta}")
        if scaling is not None and not (min(scaling) > 0 and scaling[1] <= scaling[2]):
            raise ValueError(
                f"the rotary scaling needs numbers above 0, with low at most high, not {scaling}"
            )
        self.kv_heads = plain(kv_heads)
        self.theta = plain(theta)
        self.scaling = plain(scaling)

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """Turn the queries and keys by their positions, then attend. Values are not turned."""
        require_grouped_heads(x, self.heads, self.kv_heads)
        q, k, v = self._split(x)
        angles = self._angles(context.positions, q)
        y, cache = self.attend(rotate(q, angles), rotate(k, angles), v, context)
        return y, (x, context.positions, cache)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """dK and dV are sums over a group's heads. dQ and dK are turned back by the same angles."""
        x, positions, cache = cache
        q, k, v = self._split(x)
        angles = self._angles(positions, q)
        dq, dk, dv = self.attend_backward(dy, rotate(q, angles), rotate(k, angles), v, cache)
        return self._join(rotate(dq, -angles), rotate(dk, -angles), dv)

    def split_rule(self) -> SplitRule:
        return SplitRule(groups=self.kv_heads)

    def keep_groups(self, first: int, count: int) -> None:
        per_group = self.heads // self.kv_heads
        self.first_head, self.heads, self.kv_heads = first * per_group, count * per_group, count

    def _angles(self, positions: Array | None, q: Array) -> Array:
        """position · ω, as (N or 1, 1, L, D/2). In float64, since float32 is too coarse for a far position."""
        length, depth = q.shape[2:]
        positions = np.arange(length)[None] if positions is None else positions
        angles: Array = positions[:, None, :, None] * frequencies(depth, self.theta, self.scaling)
        return angles

    def _split(self, x: Array) -> tuple[Array, Array, Array]:
        """x → q (N, H, L, D), k and v (N, G, L, D)."""
        heads = split_heads(x, self.heads + 2 * self.kv_heads)
        q, k, v = (heads.compress(self._is(part), axis=1) for part in "qkv")
        return q, k, v

    def _join(self, q: Array, k: Array, v: Array) -> Array:
        """The inverse of `_split`."""
        heads = np.empty((len(q), self.heads + 2 * self.kv_heads, *q.shape[2:]), q.dtype)
        heads[:, self._is("q")], heads[:, self._is("k")], heads[:, self._is("v")] = q, k, v
        return merge_heads(heads)

    def _is(self, part: str) -> Array:
        """Which of the H + 2G blocks of D columns hold this part. With H = 4 and G = 2 they are q q k v q q k v."""
        group = "q" * (self.heads // self.kv_heads) + "kv"
        return np.array([letter == part for letter in group * self.kv_heads])

"""Grouped-query attention (Ainslie et al., 2023) with rotary positions: the attention of Llama.

The H heads form G groups, and a group's heads share one key and one value per token. That makes the key-value
cache H/G times smaller. The attention itself is that of attention.py.
"""

import numpy as np

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.attention import CausalAttention
from minitrain.nn.checks.tokens import require_grouped_heads
from minitrain.nn.forward_context import Context
from minitrain.nn.hyperparameters import plain
from minitrain.nn.layer import SplitRule
from minitrain.nn.rotary import Scaling, cos_and_sin, rotate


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
        cos, sin = self._cos_and_sin(context.positions, q)
        y, cache = self.attend(rotate(q, cos, sin), rotate(k, cos, sin), v, context)
        return y, (x, context.positions, cache)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """dK and dV are sums over a group's heads. dQ and dK are turned back by the same angles."""
        x, positions, cache = cache
        q, k, v = self._split(x)
        cos, sin = self._cos_and_sin(positions, q)
        dq, dk, dv = self.attend_backward(dy, rotate(q, cos, sin), rotate(k, cos, sin), v, cache)
        return self._join(rotate(dq, cos, -sin), rotate(dk, cos, -sin), dv)

    def split_rule(self) -> SplitRule:
        return SplitRule(groups=self.kv_heads)

    def keep_groups(self, first: int, count: int) -> None:
        per_group = self.heads // self.kv_heads
        self.first_head, self.heads, self.kv_heads = first * per_group, count * per_group, count

    def _cos_and_sin(self, positions: Array | None, q: Array) -> tuple[Array, Array]:
        """Each is (N or 1, 1, L, D): all heads turn alike."""
        length, depth = q.shape[2:]
        positions = np.arange(length)[None] if positions is None else positions
        return cos_and_sin(positions[:, None], depth, self.theta, self.scaling, q.dtype)

    def _split(self, x: Array) -> tuple[Array, Array, Array]:
        """x → q (N, H, L, D), k and v (N, G, L, D)."""
        groups = self._groups(x)
        q, k, v = groups[:, :, :-2].copy(), groups[:, :, -2].copy(), groups[:, :, -1].copy()
        return q.reshape(len(x), self.heads, *k.shape[2:]), k, v

    def _join(self, q: Array, k: Array, v: Array) -> Array:
        """The inverse of `_split`."""
        examples, _, length, depth = q.shape
        x = np.empty((examples, length, (self.heads + 2 * self.kv_heads) * depth), q.dtype)
        groups = self._groups(x)
        groups[:, :, :-2], groups[:, :, -2], groups[:, :, -1] = q.reshape(groups[:, :, :-2].shape), k, v
        return x

    def _groups(self, x: Array) -> Array:
        """A view of x as (N, G, H/G + 2, L, D). With H = 4 and G = 2, its columns go q q k v q q k v."""
        per_group, depth = self.heads // self.kv_heads + 2, x.shape[2] // (self.heads + 2 * self.kv_heads)
        return x.reshape(*x.shape[:2], self.kv_heads, per_group, depth).transpose(0, 2, 3, 1, 4)

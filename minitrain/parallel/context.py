"""Context parallelism, or ring attention (Liu et al., 2023): C ranks each hold L/C of a window's tokens.

So a rank keeps 1/C of the activations. Most layers work on each token alone, and need nothing from the others.
Only attention does: its queries stay where they are, and the keys and values travel round a ring of the ranks.
Each visit is a few more tiles for the running softmax of nn/tiled_attention.py.

The window is cut into K blocks, and a rank holds K/C of them. A block meets the others in the same order wherever
they are held, so the bits depend on K and not on C. Per layer a rank sends (K − 1)/K of the whole window's keys
and values in forward. Backward sends as much again, and all of their gradients.
"""

from collections.abc import Iterator

import numpy as np

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array
from minitrain.nn.kernels.tiles import Masks, Tiles
from minitrain.nn.tiled_attention import RunningGradient, RunningSoftmax


def zigzag(window: int, blocks: int) -> Array:
    """(K, L/K): the places of each block's tokens. Block b has pieces b and 2K − 1 − b of 2K equal pieces.

    Under a causal mask a late token has more keys to read than an early one. With one early and one late piece,
    all blocks have the same work. For K = 4, the window's pieces go to the blocks 0 1 2 3 3 2 1 0.
    """
    pieces = np.arange(window).reshape(2 * blocks, -1)
    return np.concatenate([pieces[:blocks], pieces[::-1][:blocks]], axis=1)


class Ring:
    """Attention for this rank's tokens, which are its blocks side by side. Both passes are collective."""

    def __init__(self, group: Communicator, blocks: int, window: int) -> None:
        self.group = group
        self.blocks = blocks
        self.window = window
        self.places = zigzag(window, blocks)
        each = blocks // group.size
        self.own = range(group.rank * each, (group.rank + 1) * each)

    def forward(self, q: Array, k: Array, v: Array, masks: Masks) -> tuple[Array, Array]:
        """At turn t, the queries of block b meet the keys and values of block b − t. Returns Y and log-sum-exp."""
        softmaxes = [RunningSoftmax(block) for block in self.cut(q)]
        visitors = self.cut(np.stack([k, v]))
        for turn in range(self.blocks):
            if turn:
                visitors = self._pass_on(visitors)
            for softmax, kv, tiles in zip(softmaxes, visitors, self._tiles(turn, masks), strict=True):
                softmax.add(kv[0], kv[1], tiles)
        ys, log_sum_exps = zip(*(softmax.result() for softmax in softmaxes), strict=True)
        return np.concatenate(ys, axis=-2), np.concatenate(log_sum_exps, axis=-2)

    def backward(
        self, dy: Array, q: Array, k: Array, v: Array, y: Array, log_sum_exp: Array, masks: Masks
    ) -> tuple[Array, Array, Array]:
        """The same turns. dK and dV travel with their block and grow at each stop; after K hops they are home."""
        by_block = zip(*map(self.cut, (dy, q, y, log_sum_exp)), strict=True)
        gradients = [RunningGradient(*arrays) for arrays in by_block]
        visitors = self.cut(np.stack([k, v]))
        dkvs = [np.zeros_like(kv) for kv in visitors]
        for turn in range(self.blocks):
            if turn:
                visitors = self._pass_on(visitors)
            for gradient, kv, dkv, tiles in zip(
                gradients, visitors, dkvs, self._tiles(turn, masks), strict=True
            ):
                gradient.add(kv[0], kv[1], dkv[0], dkv[1], tiles)
            dkvs = self._pass_on(dkvs)
        dk, dv = np.concatenate(dkvs, axis=-2)
        return np.concatenate([gradient.dq for gradient in gradients], axis=-2), dk, dv

    def _pass_on(self, visitors: list[Array]) -> list[Array]:
        """Every visitor moves on by one block. So only the last leaves this rank, and a new first one arrives."""
        return [self.group.shift(visitors[-1]), *visitors[:-1]]

    def _tiles(self, turn: int, masks: Masks) -> Iterator[Tiles]:
        for block in self.own:
            yield masks.tiles(self.places[block], self.places[(block - turn) % self.blocks])

    def cut(self, x: Array) -> list[Array]:
        """(…, L/C, D) into blocks that lie in memory alike, however many of them a rank has."""
        return [np.ascontiguousarray(block) for block in np.split(x, len(self.own), axis=-2)]

"""A micro-batch under context parallelism: which of its tokens this rank has, on the way in and on the way out.

Every context rank is given the whole windows, with targets that are shifted already, and cuts out its own tokens.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minitrain.comm import Communicator
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.forward_context import Context
from minitrain.nn.kernels.tiles import Masks
from minitrain.parallel.context import Ring
from minitrain.parallel.tree_sum import tree_sum
from minitrain.parallel.vocabulary import SplitLogits, split_cross_entropy


class SplitWindow(Ring):
    """The ring, and the ways between (N, L, …) for the whole window and (N, L/C, …) for this rank's tokens."""

    def __init__(self, group: Communicator, blocks: int, x: Array, whole: Context) -> None:
        if not has_tokens(x):
            raise UsageError(
                "context parallelism needs tokens (examples, L) or features (examples, L, features), "
                f"but the input is {x.dtype} {x.shape}"
            )
        require_even_blocks(x.shape[1], blocks)
        super().__init__(group, blocks, x.shape[1])
        self.documents, self.positions = whole.documents, whole.positions
        self.own_places = self.places[self.own].reshape(-1)

    def forward(self, q: Array, k: Array, v: Array, masks: Masks) -> tuple[Array, Array]:
        if q.shape[2] != len(self.own_places):
            raise UsageError(
                f"attention was given {q.shape[2]} of this context rank's {len(self.own_places)} tokens. A layer with "
                "is_tokenwise = True must keep its attention layers in attributes, and hand them all its tokens"
            )
        return super().forward(q, k, v, masks)

    def own_tokens(self, whole: Array) -> Array:
        return whole.take(self.own_places, axis=1)

    def gather(self, own: Array) -> Array:
        """The whole window, in its own order again. Collective."""
        by_block = self.group.all_gather(own.swapaxes(0, 1)).swapaxes(0, 1)
        return by_block.take(np.argsort(self.places.reshape(-1)), axis=1)

    def blocks_of(self, own: Array) -> list[Array]:
        return [np.ascontiguousarray(block) for block in np.split(own, len(self.own), axis=1)]

    def sum(self, own: Array) -> Array:
        """(N, L/C, E) → (E,), over all tokens of the whole windows. Collective."""
        return tree_sum(
            [block.reshape(-1, own.shape[-1]).sum(axis=0) for block in self.blocks_of(own)], self.group
        )

    def by_block(self, bins: Array, count: int) -> tuple[Array, int]:
        """Divide each of `count` bins, into which tokens fall, into one per block. Returns the new bins and count."""
        blocks = len(self.own)
        return bins * blocks + np.arange(blocks).repeat(bins.shape[1] // blocks)[:, None], count * blocks

    def own_context(self, context: Context) -> Context:
        return replace(self._context_at(self.own_places, context), ring=self)

    def block_context(self, number: int, context: Context) -> Context:
        return self._context_at(self.places[self.own[number]], context)

    def whole_context(self, context: Context) -> Context:
        return replace(
            context, places=None, window=None, documents=self.documents, positions=self.positions, ring=None
        )

    def _context_at(self, places: Array, context: Context) -> Context:
        documents, positions = (None if a is None else a[:, places] for a in (self.documents, self.positions))
        return replace(context, places=places, window=self.window, documents=documents, positions=positions)


@dataclass(frozen=True)
class BlockLogits:
    """The logits of this rank's tokens, one entry per block. As an array, it is the whole window's: a collective."""

    blocks: list[Any]  # Arrays, or SplitLogits if the vocabulary is split too.
    window: SplitWindow

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), self.window.window, *self.blocks[0].shape[2:]

    def __len__(self) -> int:
        return len(self.blocks[0])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self.window.gather(np.concatenate([np.asarray(block, dtype) for block in self.blocks], axis=1))

    def argmax(self, axis: int = -1) -> Array:
        return self.window.gather(np.concatenate([block.argmax(axis=-1) for block in self.blocks], axis=1))

    def cross_entropy(self, targets: Array) -> tuple[Array, "BlockLogits"]:
        """A window's loss is the mean of its K blocks' losses, whichever ranks have them."""
        window, losses, gradients = self.window, [], []
        for logits, own in zip(self.blocks, window.blocks_of(window.own_tokens(targets)), strict=True):
            loss, gradient = split_cross_entropy(logits, own)
            values = gradient.share if isinstance(gradient, SplitLogits) else gradient
            values /= window.blocks
            losses.append(loss)
            gradients.append(gradient)
        return tree_sum(losses, window.group) / window.blocks, BlockLogits(gradients, window)


def has_tokens(x: object) -> bool:
    """Whether axis 1 can be a window: in floats of shape (N, C) it is the features."""
    return isinstance(x, np.ndarray) and x.ndim >= (2 if x.dtype.kind in "iu" else 3)


def require_even_blocks(window: int, blocks: int) -> None:
    if window % (2 * blocks):
        fitting = ", ".join(str(k) for k in range(1, window + 1) if k == 1 or window % (2 * k) == 0)
        raise UsageError(
            f"a window of {window} tokens does not divide into {blocks} context blocks of two equal pieces each. "
            f"--context-blocks, which is --cp-size unless you give it, can be {fitting}"
        )

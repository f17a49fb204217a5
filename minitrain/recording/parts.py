"""Cut what a rank holds into slices and context blocks. Those are the same on every mesh; only their owners differ."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from minitrain import nn
from minitrain.nn.arrays import Array
from minitrain.nn.containers import Wrapper
from minitrain.nn.lora import LoRA
from minitrain.parallel.slicing import Slicing, SplitParameter
from minitrain.parallel.tensor import ColumnParallelLinear, RowParallelLinear
from minitrain.parallel.vocabulary import SplitUnembedding
from minitrain.recording.fingerprint import Fingerprint, fingerprint

# A block, a slice, and the fingerprint of what lies in both.
Part = tuple[int | None, int | None, Fingerprint]


@dataclass(frozen=True, eq=False)
class Tokens:
    """Which examples and tokens a layer was given."""

    examples: Array
    places: Array | None  # None for the whole window.
    blocks: tuple[int | None, ...]

    @classmethod
    def of(cls, context: nn.Context, block_count: int) -> "Tokens":
        assert context.indices is not None
        if context.places is None or context.window is None:
            return cls(context.indices, None, (None,))
        length = context.window // block_count  # Block b begins with piece b, and a piece is half a block.
        return cls(context.indices, context.places, tuple((context.places[::length] * 2 // length).tolist()))


def activation_parts(x: Array, tokens: Tokens, slicing: Slicing, split: int | None) -> Iterator[Part]:
    """`split` is None if x has all features. Otherwise it has this rank's share of so many parts, such as Q, K, V."""
    where = {0: tokens.examples} if x.ndim and len(x) == len(tokens.examples) else {}
    blocks = [(tokens.blocks[0], x, where)]
    if tokens.places is not None and x.shape[1:2] == tokens.places.shape:
        count = len(tokens.blocks)
        pieces = zip(tokens.blocks, np.split(x, count, axis=1), np.split(tokens.places, count), strict=True)
        blocks = [(block, piece, where | {1: places}) for block, piece, places in pieces]
    for block, piece, places in blocks:
        if split is None:
            yield block, None, fingerprint(piece, places)
        else:
            yield from ((block, *each) for each in _slices(piece, places, slicing, x.ndim - 1, split))


def parameter_parts(x: Array, parameter: nn.Parameter, block: int | None = None) -> Iterator[Part]:
    """x is shaped like the parameter."""
    if isinstance(parameter, SplitParameter):
        slices = _slices(x, {}, parameter.slicing, parameter.axis, parameter.parts)
        yield from ((block, *each) for each in slices)
    else:
        yield block, None, fingerprint(x)


def split_after(layer: nn.Layer, split: int | None) -> int | None:
    """How a layer's output is split over the tensor ranks, given how its input is."""
    while isinstance(layer, Wrapper | LoRA):
        layer = layer.base if isinstance(layer, LoRA) else layer.inner
    if isinstance(layer, ColumnParallelLinear) and layer.slicing and not layer.gather:
        return layer.parts
    if isinstance(layer, SplitUnembedding):
        return 1
    if split is None or isinstance(layer, RowParallelLinear):
        return None
    rule = layer.split_rule()
    return 1 if rule and rule.parts > 1 else split


def _slices(
    x: Array, places: dict[int, Array], slicing: Slicing, axis: int, parts: int
) -> Iterator[tuple[int, Fingerprint]]:
    """It does without slicing.py's `cut`, which may be the very code that is being checked."""
    here = np.arange(x.shape[axis]).reshape(parts, slicing.each, -1)
    in_whole = np.arange(x.shape[axis] * slicing.ranks).reshape(parts, slicing.slices, -1)
    for own in range(slicing.each):
        number = slicing.rank * slicing.each + own
        piece = x.take(here[:, own].ravel(), axis)
        yield number, fingerprint(piece, places | {axis: in_whole[:, number].ravel()})

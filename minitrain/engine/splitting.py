"""Decide which of a model's layers are split over the tensor-parallel ranks, and split them.

Megatron's pattern is two Linear layers with nothing between them that mixes features, or only attention, which
mixes them within a head. Wherever a chain has that, the first is split by columns and the second by rows. A
layer that is declared parallel is split outside the pattern too, at the price of a gather. The rest is replicated.
"""

from collections import Counter
from collections.abc import Iterator
from typing import cast

import numpy as np

from minitrain import nn
from minitrain.engine.grouping import chain_of
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.layer import Context, held, is_plain
from minitrain.parallel.slicing import Slicing, SplitParameter
from minitrain.parallel.tensor import ColumnParallelLinear, RowParallelLinear
from minitrain.parallel.vocabulary import SplitEmbedding, SplitUnembedding


class SplitDropout(nn.Dropout):
    """Drops what the whole layer would of this rank's features, by running among zeros for the others'."""

    slicing: Slicing

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        if not context.training or self.rate == 0:
            return x, None
        y, cache = super().forward(self._widened(x), context)
        return self.slicing.own(y), cache

    def backward(self, dy: Array, cache: Cache) -> Array:
        return dy if cache is None else self.slicing.own(super().backward(self._widened(dy), cache))

    def _widened(self, x: Array) -> Array:
        before, after = self.slicing.rank, self.slicing.ranks - 1 - self.slicing.rank
        return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(before * x.shape[-1], after * x.shape[-1])])


def split_model(model: nn.Layer, slicing: Slicing) -> None:
    """Changes the model, so hand it a copy. Layers change their class in place, wherever they are held."""
    chain, uses = [link.layer for link in chain_of(model)], _uses(model)
    for layers in _sequences(chain):
        for first, between, second in _pairs(layers, uses, slicing.slices):
            _split_pair(first, between, second, slicing)
    for layer in model.named_layers().values():
        if isinstance(layer, ColumnParallelLinear | RowParallelLinear) and layer.slicing is None:
            features = layer.weight.shape[isinstance(layer, ColumnParallelLinear)]
            if features % slicing.slices or any(uses[id(p)] > 1 for p in layer.named_parameters().values()):
                raise UsageError(
                    f"{type(layer).__name__} {layer.name} cannot be split: its weights must not be tied, and its "
                    f"{features} features must divide into {slicing.slices} slices"
                )
            layer.split(slicing, gather=True)
    _split_vocabulary(chain, uses, slicing)


def head_counts(model: nn.Layer) -> set[int]:
    return {layer.heads for layer in model.named_layers().values() if isinstance(layer, nn.CausalAttention)}


def keep_own_heads(attention: nn.CausalAttention, slicing: Slicing) -> None:
    """Make the layer compute just this rank's heads, from its share of [Q | K | V]."""
    attention.heads //= slicing.ranks
    attention.first_head = slicing.rank * attention.heads


def _uses(model: nn.Layer) -> Counter[int]:
    """In how many places each layer and parameter is held, by id. What is in several has to stay whole."""
    layers = model.named_layers().values()
    uses = Counter(id(member) for layer in layers for _, member in held(vars(layer).items()))
    return uses | Counter(id(link.layer) for link in chain_of(model))


def _sequences(chain: list[nn.Layer]) -> Iterator[list[nn.Layer]]:
    """Lists of layers that are known to run one after another."""
    yield chain
    inside = {id(layer): layer for link in chain for layer in link.named_layers().values()}
    for layer in inside.values():
        if is_plain(layer, nn.Sequential):
            yield list(cast(nn.Sequential, layer).layers.values())


def _pairs(
    layers: list[nn.Layer], uses: Counter[int], slices: int
) -> Iterator[tuple[nn.Linear, list[nn.Layer], nn.Linear]]:
    def is_free(layer: nn.Layer, *kinds: type[nn.Layer]) -> bool:
        members = layer, *layer.named_parameters().values()
        is_split = getattr(layer, "slicing", None) is not None
        return type(layer) in kinds and not is_split and all(uses[id(member)] == 1 for member in members)

    first: nn.Linear | None = None
    between: list[nn.Layer] = []
    for layer in layers:
        if first and is_free(layer, nn.Linear, RowParallelLinear):
            yield first, between, cast(nn.Linear, layer)
            first = None
        elif is_free(layer, nn.Linear, ColumnParallelLinear):
            linear = cast(nn.Linear, layer)
            first, between = linear if linear.weight.shape[1] % slices == 0 else None, []
        elif is_free(layer, nn.Dropout, *[nn.CausalAttention] * (not between)) or _is_elementwise(layer):
            between.append(layer)
        else:
            first = None


def _is_elementwise(layer: nn.Layer) -> bool:
    declared = type(layer) in (nn.ReLU, nn.GELU) or getattr(layer, "is_elementwise", False)
    return declared and not layer.named_parameters()


def _split_pair(first: nn.Linear, between: list[nn.Layer], second: nn.Linear, slicing: Slicing) -> None:
    parts = 1
    for layer in between:
        if isinstance(layer, nn.CausalAttention):
            parts = 3
            keep_own_heads(layer, slicing)
        elif type(layer) is nn.Dropout:
            layer.__class__ = SplitDropout
            cast(SplitDropout, layer).slicing = slicing
    first.__class__, second.__class__ = ColumnParallelLinear, RowParallelLinear
    cast(ColumnParallelLinear, first).split(slicing, gather=False, parts=parts)
    cast(RowParallelLinear, second).split(slicing, gather=False)


def _split_vocabulary(chain: list[nn.Layer], uses: Counter[int], slicing: Slicing) -> None:
    """If the model ends in a head that is tied to its embedding, and to nothing else."""
    head = chain[-1]
    if type(head) is nn.Unembedding and uses[id(head.weight)] == 2 and uses[id(head)] == 1:
        for layer in chain:
            if type(layer) is nn.Embedding and layer.weight is head.weight:
                layer.__class__, head.__class__ = SplitEmbedding, SplitUnembedding
                layer.weight = head.weight = SplitParameter(head.weight, slicing, axis=0)

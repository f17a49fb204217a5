"""Decide which of a model's layers are split over the tensor-parallel ranks, and make a copy in which they are.

Megatron's pattern is two Linear layers, between which every layer has a `split_rule`: it mixes features only within
groups, such as heads, or not at all. Wherever a chain has that, the first is split by columns and the second by rows.
A language model's two ends are split by vocabulary. A layer that is declared parallel is split outside the pattern
too, at the price of a gather. The rest is replicated.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar, cast

from minitrain import nn
from minitrain.engine.grouping import chain_of
from minitrain.engine.guards.split_rules import with_rule_checked
from minitrain.errors import UsageError
from minitrain.nn.layer import SplitRule, is_plain, members
from minitrain.nn.lora import LoRA
from minitrain.parallel.slicing import Slicing, SplitParameter
from minitrain.parallel.tensor import ColumnParallelLinear, RowParallelLinear
from minitrain.parallel.vocabulary import SplitEmbedding, SplitUnembedding

Kind = TypeVar("Kind", bound=nn.Layer)


def split_model(model: nn.Layer, slicing: Slicing) -> nn.Layer:
    """A copy of the model whose parameters are this rank's shares."""
    splitter, chain = _Splitter(model, slicing), [link.layer for link in chain_of(model)]
    for layers in _sequences(chain):
        splitter.split_pairs(layers)
    splitter.split_declared(model)
    splitter.split_vocabulary(chain)
    return copy.deepcopy(model, splitter.replacements)  # It takes them for copies that it has made already.


def head_counts(model: nn.Layer) -> set[int]:
    """The numbers of heads, or of other groups, that the tensor-parallel ranks must share evenly."""
    rules = (layer.split_rule() for layer in model.named_layers().values())
    return {rule.groups for rule in rules if rule and rule.groups}


def keep_own_heads(layer: nn.Layer, heads: int, slicing: Slicing) -> None:
    """Make the layer compute just this rank's share of its `heads`, from its share of the input."""
    each = heads // slicing.ranks
    layer.keep_groups(slicing.rank * each, each)


class _Splitter:
    """Collects the `replacements`, each under the id of the layer whose place it takes."""

    def __init__(self, model: nn.Layer, slicing: Slicing) -> None:
        self.slicing = slicing
        self.replacements: dict[int, Any] = {}
        # In how many places each layer and parameter is held. What is in several has to stay whole.
        layers = [layer for layer in model.named_layers().values() if not isinstance(layer, LoRA)]
        self.uses = Counter(id(member) for layer in layers for _, member in members(layer))
        self.uses |= Counter(id(link.layer) for link in chain_of(model))

    def split_pairs(self, layers: list[nn.Layer]) -> None:
        first: nn.Layer | None = None
        between: list[nn.Layer] = []
        for layer in layers:
            if first and self._is_free(layer, RowParallelLinear) and self._divides(first, between):
                self._split_pair(first, between, layer)
                first = None
            elif self._is_free(layer, ColumnParallelLinear):
                first, between = layer, []
            elif self._may_follow(between, layer):
                between.append(layer)
            else:
                first = None

    def split_declared(self, model: nn.Layer) -> None:
        for layer in model.named_layers().values():
            if (
                isinstance(layer, ColumnParallelLinear | RowParallelLinear)
                and id(layer) not in self.replacements
            ):
                features = layer.weight.shape[isinstance(layer, ColumnParallelLinear)]
                if features % self.slicing.slices or any(self.uses[id(p)] > 1 for p in _parameters(layer)):
                    raise UsageError(
                        f"{type(layer).__name__} {layer.name} cannot be split: its weights must not be tied, and its "
                        f"{features} features must divide into {self.slicing.slices} slices"
                    )
                self._replace(layer, type(layer)).split(self.slicing, gather=True)

    def split_vocabulary(self, chain: list[nn.Layer]) -> None:
        """If the chain ends in a head. It may be tied to the Embedding, and to nothing else."""
        head, embeddings = chain[-1], [layer for layer in chain if type(layer) is nn.Embedding]
        if type(head) is nn.Unembedding:
            ends: list[Any] = [layer for layer in (*embeddings, head) if self.uses[id(layer)] == 1]
            for weight, holders in Counter(layer.weight for layer in ends).items():
                if self.uses[id(weight)] == holders and weight.shape == head.weight.shape:
                    share = SplitParameter(copy.deepcopy(weight), self.slicing, axis=0)
                    for layer in (layer for layer in ends if layer.weight is weight):
                        kind: type[Any] = SplitUnembedding if layer is head else SplitEmbedding
                        self._replace(layer, kind).weight = share
        elif embeddings and self._is_free(head, ColumnParallelLinear) and self._divides(head, []):
            for linear in _linears(head, "lora_b"):
                self._replace(linear, ColumnParallelLinear).split(self.slicing, gather=True)

    def _split_pair(self, first: nn.Layer, between: list[nn.Layer], second: nn.Layer) -> None:
        slicing = self.slicing
        for linear in _linears(first, "lora_b"):
            self._replace(linear, ColumnParallelLinear).split(slicing, gather=False, parts=_parts(between))
        for layer in between:
            own = copy.deepcopy(layer)
            if groups := _rule(layer).groups:
                keep_own_heads(own, groups, slicing)
            if isinstance(own, nn.Dropout):
                own.share = slicing.rank, slicing.ranks
            self.replacements[id(layer)] = with_rule_checked(own, layer, slicing)
        for linear in _linears(second, "lora_a"):
            self._replace(linear, RowParallelLinear).split(slicing, gather=False)

    def _is_free(self, layer: nn.Layer, kind: type[nn.Linear]) -> bool:
        """Whether it is a Linear that can become one of this `kind`."""
        linear = layer.base if isinstance(layer, LoRA) else layer
        fits = is_plain(linear, nn.Linear) or type(linear) is kind
        used_once = all(self.uses[id(member)] <= 1 for member in (layer, *_parameters(layer)))
        return fits and used_once and id(linear) not in self.replacements

    def _may_follow(self, between: list[nn.Layer], layer: nn.Layer) -> bool:
        """Whether the layer can stand inside a pair, behind the others there."""
        if layer.split_rule() is None or layer.named_parameters() or layer.named_buffers():
            return False
        if _rule(layer).parts > 1 and not all(map(_is_alike_on_all_ranks, between)):
            return False  # A rank's share of several parts is no run of neighbouring columns.
        return self.uses[id(layer)] == 1 or _is_alike_on_all_ranks(layer)

    def _divides(self, first: nn.Layer, between: list[nn.Layer]) -> bool:
        return _linears(first, "lora_b")[0].weight.shape[1] % (_parts(between) * self.slicing.slices) == 0

    def _replace(self, layer: nn.Layer, kind: type[Kind]) -> Kind:
        replacement = self.replacements[id(layer)] = object.__new__(kind)
        vars(replacement).update(copy.deepcopy(vars(layer)))
        return replacement


def _sequences(chain: list[nn.Layer]) -> Iterator[list[nn.Layer]]:
    """Lists of layers that are known to run one after another."""
    yield chain
    inside = {id(layer): layer for link in chain for layer in link.named_layers().values()}
    for layer in inside.values():
        if is_plain(layer, nn.Sequential):
            yield list(cast(nn.Sequential, layer).layers.values())
        elif is_plain(layer, nn.Chain):
            yield cast(nn.Chain, layer).links()


def _linears(layer: nn.Layer, adapter: str) -> list[nn.Linear]:
    """The layer, or a LoRA's base and the half of its `adapter` that lies along the split axis."""
    return [layer.base, getattr(layer, adapter)] if isinstance(layer, LoRA) else [cast(nn.Linear, layer)]


def _parameters(layer: nn.Layer) -> list[nn.Parameter]:
    return list(layer.named_parameters().values())


def _rule(layer: nn.Layer) -> SplitRule:
    return layer.split_rule() or SplitRule()


def _parts(between: list[nn.Layer]) -> int:
    return max((_rule(layer).parts for layer in between), default=1)


def _is_alike_on_all_ranks(layer: nn.Layer) -> bool:
    """Whether it need not know which features it has."""
    return _rule(layer) == SplitRule() and not isinstance(layer, nn.Dropout)

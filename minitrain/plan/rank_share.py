"""What a rank of a mesh would hold, compute and send. The model is cut by the code that cuts it for training."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

from minitrain import nn
from minitrain.engine import balancing
from minitrain.engine.grouping import ChainLink, chain_of
from minitrain.engine.placement import Placement, place
from minitrain.meter.activations import Activations, Footprint, activations
from minitrain.parallel.slicing import Slicing, SplitParameter
from minitrain.parallel.tensor import ColumnParallelLinear, RowParallelLinear
from minitrain.parallel.tree_sum import subtrees_by_rank
from minitrain.parallel.vocabulary import SplitEmbedding, SplitUnembedding
from minitrain.plan.miniature import Miniature
from minitrain.plan.outlines import Outline
from minitrain.train.activation_memory import footprints_by_name, split_chain
from minitrain.train.settings import Settings

_FIRST_BLOCK = "block1"
_SUMS_IN_THE_LOSS = 5  # Of one number a token: three for the loss, and two for the accuracy.
_COPIES_OF_THE_LOGITS = 3  # They, their gradient, and that gradient scaled.


@dataclass(frozen=True)
class Part:
    """A rank's share of one pipeline stage. All that concerns activations is for one example."""

    unit_sizes: tuple[int, ...]
    work: float  # Its share of the whole model's multiply-adds.
    activations: Activations
    logits_bytes: float  # What the loss holds, on the last stage.
    tensor_bytes: float
    tensor_sums: int
    scratch_bytes: float  # The other ranks' pieces, while a split embedding's rows are summed.
    pipeline_bytes: float
    neighbours: int
    tied: int  # Parameters that another stage has too.


@dataclass(frozen=True)
class _LinkShare:
    sizes: dict[str, int]  # By parameter.
    work: float
    footprint: Footprint
    tensor_bytes: float
    tensor_sums: int
    scratch_bytes: float


class Parts:
    """Cutting by layers and splitting each layer do not depend on each other, so each is done once."""

    def __init__(self, outline: Outline, settings: Settings) -> None:
        self.model, self._outline, self._settings = outline.model, outline, settings
        self.model.prepare(settings.master_dtype)
        self.bucket_elements = settings.bucket_size // settings.storage_dtype.itemsize
        self.parameters = sum(parameter.size for parameter in self.model.named_parameters().values())
        self._links = chain_of(self.model)
        self._work = [
            cost * outline.tokens + self._attention_work(link)
            for link, cost in zip(self._links, balancing.costs(self._links, outline.image), strict=True)
        ]
        self.multiply_adds = sum(self._work)  # In the forward pass of one example.
        self.on = cache(self._parts)
        self._cut, self._split = cache(self._placement), cache(self._shares)

    def splits(self, tp_size: int) -> bool:
        """Whether tensor parallelism on so many ranks finds anything to split."""
        return any(share.tensor_sums for share in self._split(tp_size, tp_size).values())

    def _parts(self, tp_size: int, pp_size: int, slices: int) -> list[Part]:
        """By pipeline stage."""
        shares, placed = self._split(slices, tp_size), self._cut(pp_size)
        stages = [
            [[shares[link.name] for link in group] for group in placed.groups_of(s)] for s in range(pp_size)
        ]
        sizes = [
            [{n: size for link in unit for n, size in link.sizes.items()} for unit in stage]
            for stage in stages
        ]
        holders = Counter(name for stage in sizes for name in set().union(*stage))
        widening = self._settings.master_dtype.itemsize / self._settings.storage_dtype.itemsize
        parts = []
        for number, (units, unit_sizes) in enumerate(zip(stages, sizes, strict=True)):
            links, is_last = [link for unit in units for link in unit], number == pp_size - 1
            taken, given = sum(links[0].footprint.input.values()), sum(links[-1].footprint.output.values())
            parts.append(
                Part(
                    unit_sizes=tuple(sum(unit.values()) for unit in unit_sizes),
                    work=sum(link.work for link in links) / self.multiply_adds,
                    activations=activations(
                        [[link.footprint for link in unit] for unit in units], self._settings.recompute
                    ),
                    logits_bytes=_COPIES_OF_THE_LOGITS * given * widening * is_last,
                    tensor_bytes=sum(link.tensor_bytes for link in links),
                    tensor_sums=sum(link.tensor_sums for link in links),
                    scratch_bytes=max(link.scratch_bytes for link in links),
                    pipeline_bytes=taken * (number > 0) + given * (not is_last),
                    neighbours=(number > 0) + (not is_last),
                    tied=sum(
                        size * (holders[name] - 1) for unit in unit_sizes for name, size in unit.items()
                    ),
                )
            )
        return parts

    def _placement(self, pp_size: int) -> Placement:
        exact, image = self._settings.exact, self._outline.image
        return place(self.model, Slicing(1), range(pp_size), self.bucket_elements, exact=exact, example=image)

    def _shares(self, slices: int, tp_size: int) -> dict[str, _LinkShare]:
        miniature, dtype = Miniature(slices, tp_size), self._settings.storage_dtype
        small, example = self._outline.runnable(miniature)
        small.prepare(self._settings.master_dtype)
        runs = split_chain(small, slices if self._outline.image is not None else tp_size, tp_size)
        footprints = footprints_by_name(runs, example, dtype, miniature.true_size)
        short = self._outline.short or self.model
        short.prepare(self._settings.master_dtype)
        split = {link.name: link for link in split_chain(short, slices, tp_size)}
        shares = {}
        for number, (whole, work) in enumerate(zip(self._links, self._work, strict=True)):
            link = split.get(whole.name) or split[_FIRST_BLOCK]
            footprint = footprints[link.name]
            is_split = any(isinstance(parameter, SplitParameter) for parameter in link.parameters)
            sums = self._tensor_sums(link, slices, tp_size) if tp_size > 1 else []
            shares[whole.name] = _LinkShare(
                {p.name: own.size for p, own in zip(whole.parameters, link.parameters, strict=True)},
                work / tp_size if is_split else work,
                footprint if link.name == whole.name else footprint.copy(number),
                sum(sums),
                len(sums),
                sums[0] / 2 if sums and isinstance(link.layer, SplitEmbedding) else 0,
            )
        return shares

    def _tensor_sums(self, link: ChainLink, slices: int, tp_size: int) -> list[float]:
        """The bytes that a rank sends in each of a link's sums over the tensor-parallel ranks."""
        one_pass = self._outline.tokens * self._settings.master_dtype.itemsize * (tp_size - 1) / tp_size
        tree = (max(map(len, subtrees_by_rank(slices, tp_size))) + 1) * one_pass
        forward, backward = [], []
        for layer in link.layer.named_layers().values():
            if isinstance(layer, RowParallelLinear):
                forward.append(tree * layer.weight.shape[1])
            elif isinstance(layer, SplitEmbedding):
                forward.append(2 * one_pass * layer.weight.shape[1])
            elif isinstance(layer, ColumnParallelLinear) and link.needs_dx:
                backward.append(tree * layer.weight.shape[0])
            elif isinstance(layer, SplitUnembedding):
                backward += [tree * layer.weight.shape[1], *[2 * one_pass] * _SUMS_IN_THE_LOSS]
        return forward * (1 + self._settings.recompute) + backward

    def _attention_work(self, link: ChainLink) -> float:
        """QKᵀ and its product with V have no weights, and take L²C each."""
        attends = any(isinstance(layer, nn.CausalAttention) for layer in link.layer.named_layers().values())
        return 2 * self._outline.tokens**2 * (self._settings.width or 0) if attends else 0

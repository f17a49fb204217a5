"""What a rank of a mesh would hold, compute and send. The model is cut by the code that cuts it for training."""

import copy
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

from minitrain import nn
from minitrain.engine import balancing
from minitrain.engine.building import workload_of
from minitrain.engine.grouping import ChainLink, chain_of
from minitrain.engine.options import EngineOptions
from minitrain.engine.placement import Placement, place
from minitrain.meter.activations import Activations, Footprint, activations
from minitrain.meter.formulas import Workload
from minitrain.nn.experts import expert_parameters, mixtures_in
from minitrain.nn.tiled_attention import LONGEST_PLAIN
from minitrain.parallel.slicing import Slicing, SplitParameter
from minitrain.parallel.tensor import ColumnParallelLinear, RowParallelLinear
from minitrain.parallel.tree_sum import subtrees_by_rank
from minitrain.parallel.vocabulary import SplitEmbedding, SplitUnembedding
from minitrain.plan.miniature import Miniature
from minitrain.plan.outlines import Outline
from minitrain.train.activation_memory import footprints_by_name, split_chain
from minitrain.train.from_settings import make_optimizer
from minitrain.train.settings import Settings

_FIRST_BLOCK = "block1"
_SUMS_IN_THE_LOSS = 5  # Of one number per token: three for the loss, and two for the accuracy.
_COPIES_OF_THE_LOGITS = 3  # They, their gradient, and that gradient scaled.


@dataclass(frozen=True)
class StageShare:
    """A tensor rank's share of one pipeline stage. All that concerns activations is for one whole example."""

    units: list[Workload]  # Before they are padded and sharded.
    expert_units: list[Workload]  # Each has all experts of a block.
    work: float  # Its share of the whole model's multiply-adds.
    activations: Activations
    late_inputs: float  # What the Linears keep from B until W: their x,
    late_gradients: float  # and their dy.
    input_bytes: float
    output_bytes: float
    logits_bytes: float  # What the loss holds, on the last stage.
    tensor_bytes: float
    tensor_sums: int
    scratch_bytes: float  # The other ranks' pieces, while a split embedding's rows are summed.
    attentions: int
    tied: int  # Parameters that a unit of another pipeline rank has too.
    gathered_bytes: float  # Sent to the other tensor ranks, for an optimiser that needs whole tensors.


@dataclass(frozen=True)
class _LinkShare:
    link: ChainLink  # With a tensor rank's parameters, but not the experts'.
    experts: ChainLink | None  # With only those.
    work: float
    footprint: Footprint
    tensor_bytes: float
    tensor_sums: int
    scratch_bytes: float
    attends: bool
    late: tuple[float, float]


class ModelShares:
    """Cutting by layers and splitting each layer do not depend on each other, so each is done once."""

    def __init__(self, outline: Outline, settings: Settings) -> None:
        self.model, self.outline, self._settings = outline.model, outline, settings
        self.model.prepare(settings.master_dtype)
        self.parameters = sum(parameter.size for parameter in self.model.named_parameters().values())
        self._widening = settings.master_dtype.itemsize / settings.storage_dtype.itemsize
        self._links = chain_of(self.model)
        self._rules = make_optimizer(settings).rules(self.model)
        self._options = EngineOptions(precision=settings.precision, ema=settings.ema)
        self._work = [
            cost * outline.tokens + self._attention_work(link)
            for link, cost in zip(self._links, balancing.costs(self._links, outline.image), strict=True)
        ]
        self.multiply_adds = sum(self._work)  # In the forward pass of one example.
        self.on = cache(self._stages)
        self._cut, self._split = cache(self._placement), cache(self._shares)

    def splits(self, tp_size: int) -> bool:
        """Whether tensor parallelism on so many ranks finds anything to split."""
        return any(share.tensor_sums for share in self._split(tp_size, tp_size).values())

    def _stages(self, tp_size: int, stage_ranks: tuple[int, ...], slices: int) -> list[StageShare]:
        shares, placed = self._split(slices, tp_size), self._cut(len(stage_ranks))
        stages = [
            [[shares[link.name] for link in group] for group in placed.groups_of(stage)]
            for stage in range(len(stage_ranks))
        ]
        trained = [
            {p for unit in units for s in unit for p in s.link.parameters if not p.frozen} for units in stages
        ]
        pairs = {(p, rank) for own, rank in zip(trained, stage_ranks, strict=True) for p in own}
        holders = Counter(parameter for parameter, _ in pairs)
        settings, found = self._settings, []
        for number, units in enumerate(stages):
            links = [share for unit in units for share in unit]
            given = sum(links[-1].footprint.output.values())
            experts = [share.experts for share in links if share.experts]
            own = [*trained[number], *(p for link in experts for p in link.parameters if not p.frozen)]
            split = [p for p in own if isinstance(p, SplitParameter)]
            whole = sum(p.size for p in split if not self._rules[p.name].optimizer.elementwise)
            found.append(
                StageShare(
                    units=[self._workload([share.link for share in unit]) for unit in units],
                    expert_units=[self._workload([link]) for link in experts],
                    work=sum(share.work for share in links) / self.multiply_adds,
                    activations=activations(
                        [[s.footprint for s in unit] for unit in units], settings.recompute
                    ),
                    late_inputs=sum(share.late[0] for share in links),
                    late_gradients=sum(share.late[1] for share in links),
                    input_bytes=sum(links[0].footprint.input.values()),
                    output_bytes=given,
                    logits_bytes=_COPIES_OF_THE_LOGITS * given * self._widening * (number == len(stages) - 1),
                    tensor_bytes=sum(share.tensor_bytes for share in links),
                    tensor_sums=sum(share.tensor_sums for share in links),
                    scratch_bytes=max(share.scratch_bytes for share in links),
                    attentions=sum(share.attends for share in links),
                    tied=sum(p.size * (holders[p] - 1) for p in trained[number]),
                    gathered_bytes=3 * (tp_size - 1) * settings.master_dtype.itemsize * whole,
                )
            )
        return found

    def _workload(self, links: list[ChainLink]) -> Workload:
        return workload_of([links], self._rules, 1, self._options)

    def _placement(self, stages: int) -> Placement:
        exact, image = self._settings.exact, self.outline.image
        return place(
            self.model, Slicing(1), range(stages), self._settings.bucket_elements, exact=exact, example=image
        )

    def _shares(self, slices: int, tp_size: int) -> dict[str, _LinkShare]:
        miniature, dtype = Miniature(slices, tp_size), self._settings.storage_dtype
        small, example = self.outline.runnable(miniature)
        small.prepare(self._settings.master_dtype)
        runs = split_chain(small, slices if self.outline.image is not None else tp_size, tp_size)
        footprints = footprints_by_name(runs, example, dtype, miniature.true_size)
        short = self.outline.short or self.model
        short.prepare(self._settings.master_dtype)
        split = {link.name: link for link in split_chain(short, slices, tp_size)}
        shares, named = {}, dict[str, nn.Parameter]()
        for number, (whole, work) in enumerate(zip(self._links, self._work, strict=True)):
            link = split.get(whole.name) or split[_FIRST_BLOCK]
            footprint = footprints[link.name]
            in_experts = expert_parameters(link.layer)
            parameters: dict[bool, list[nn.Parameter]] = {False: [], True: []}
            for parameter, own in zip(whole.parameters, link.parameters, strict=True):
                renamed = named.setdefault(parameter.name, copy.copy(own))
                renamed.name = parameter.name
                parameters[own in in_experts].append(renamed)
            is_split = any(isinstance(parameter, SplitParameter) for parameter in link.parameters)
            sums = self._tensor_sums(link, slices, tp_size) if tp_size > 1 else []
            shares[whole.name] = _LinkShare(
                replace(whole, parameters=tuple(parameters[False])),
                replace(whole, parameters=tuple(parameters[True])) if in_experts else None,
                work / tp_size if is_split else work,
                footprint if link.name == whole.name else footprint.copy(number),
                sum(sums),
                len(sums),
                sums[0] / 2 if sums and isinstance(link.layer, SplitEmbedding) else 0,
                _attends(link),
                (self._late_bytes(link, in_experts, 0), self._late_bytes(link, in_experts, 1)),
            )
        return shares

    def _late_bytes(self, link: ChainLink, in_experts: set[nn.Parameter], axis: int) -> float:
        """Of the inputs (axis 0) or outputs (axis 1) of the Linears whose weights' gradient waits for W."""
        weights = [
            layer.weight for layer in link.layer.named_layers().values() if isinstance(layer, nn.Linear)
        ]
        features = sum(w.shape[axis] for w in weights if not w.frozen and w not in in_experts)
        return float(features * self.outline.tokens * self._settings.storage_dtype.itemsize)

    def _tensor_sums(self, link: ChainLink, slices: int, tp_size: int) -> list[float]:
        """The bytes that a rank sends in each of a link's sums over the tensor-parallel ranks."""
        one_pass = self.outline.tokens * self._settings.master_dtype.itemsize * (tp_size - 1) / tp_size
        tree = (max(map(len, subtrees_by_rank(slices, tp_size))) + 1) * one_pass
        load = {  # An expert gets only some of the tokens.
            id(layer): mixture.active / mixture.count
            for mixture in mixtures_in(link.layer)
            for layer in mixture.experts.named_layers().values()
        }
        forward, backward = [], []
        for layer in link.layer.named_layers().values():
            if isinstance(layer, RowParallelLinear):
                forward.append(tree * layer.weight.shape[1] * load.get(id(layer), 1))
            elif isinstance(layer, SplitEmbedding):
                forward.append(2 * one_pass * layer.weight.shape[1] / self._widening)
            elif isinstance(layer, ColumnParallelLinear) and (link.needs_dx or link.layer.is_unit):
                backward.append(tree * layer.weight.shape[0] * load.get(id(layer), 1))
            elif isinstance(layer, SplitUnembedding):
                backward += [tree * layer.weight.shape[1], *[2 * one_pass] * _SUMS_IN_THE_LOSS]
        return forward * (1 + self._settings.recompute) + backward

    def _attention_work(self, link: ChainLink) -> float:
        """QKᵀ and its product with V have no weights, and take L²C each. Tiles skip the masked half."""
        if not (shape := self.outline.shape) or not _attends(link):
            return 0
        return (1 if shape.context > LONGEST_PLAIN else 2) * shape.context**2 * shape.heads * shape.head_dim


def _attends(link: ChainLink) -> bool:
    return any(isinstance(layer, nn.CausalAttention) for layer in link.layer.named_layers().values())

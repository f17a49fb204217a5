"""The steps that build an Engine: lay out the mesh, place the model on it, and put each unit in its ZeRO stage."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.comm.mesh import Mesh
from minitrain.engine.expert_units import ExpertUnits
from minitrain.engine.grouping import ChainLink, parameters_of, units_of
from minitrain.engine.guards.mesh import require_context_fit, require_expert_fit, require_fit
from minitrain.engine.options import EngineOptions
from minitrain.engine.placement import Placement, place
from minitrain.engine.scheduling import PipelinePlan
from minitrain.engine.token_blocks import BlockGradients
from minitrain.meter.formulas import Workload
from minitrain.nn.arrays import Array
from minitrain.nn.experts import expert_parameters, mixtures_in
from minitrain.optim.optimizer import Rule
from minitrain.parallel.overlap import OverlappedModel
from minitrain.parallel.pipeline import Pipeline
from minitrain.parallel.sharded_model import ShardedModel, with_inner
from minitrain.parallel.slicing import Slicing
from minitrain.parallel.split_backward import SplitBackward

_shared_mesh = cache(Mesh)  # MPI has room for only so many groups, so Engines of one shape share theirs.


@dataclass(frozen=True)
class UnitSummary:
    name: str
    layers: tuple[str, ...]
    parameters: tuple[str, ...]
    size: int  # Of its flat buffer, padding included.
    owned: slice  # The part of that which this rank updates.


def make_mesh(model: nn.Layer, comm: Communicator, plan: PipelinePlan, options: EngineOptions) -> Mesh:
    """Refuses a mesh that does not fit the ranks or the model, and names those that do."""
    require_fit(model, comm.size, options, len(plan.stage_ranks))
    require_context_fit(model, comm.size, options)
    require_expert_fit(model, comm.size, options)
    shape = options.tp_size, options.pp_size, options.cp_size, options.ep_size
    return _shared_mesh(comm, *shape) if max(shape) > 1 else Mesh(comm)


def place_model(
    model: nn.Layer, mesh: Mesh, plan: PipelinePlan, options: EngineOptions, example: Array | None
) -> Placement:
    """Cut the chain of layers into units and pipeline stages, and split its weights over the tensor ranks."""
    if options.pp_size > 1:  # Every rank must cut the chain in the same places.
        world = mesh.world.with_own_counters()
        example = world.all_gather_objects(example if world.rank == 0 else None)[0]
    slicing = Slicing(options.slice_count, options.tp_size, mesh.tensor)
    placement = place(
        model, slicing, plan.stage_ranks, options.bucket_elements, exact=options.exact, example=example
    )
    return replace(placement, ep_size=options.ep_size)


def shard_model(placement: Placement, mesh: Mesh, plan: PipelinePlan, options: EngineOptions) -> ShardedModel:
    """This rank's units, each with its buffers, in the ZeRO stage."""
    experts, rank = ExpertUnits(mesh, options), mesh.pipeline.rank
    groups = [
        [experts.take_from(link) for link in group] if its_rank == rank else group
        for group, its_rank in zip(placement.groups, placement.ranks, strict=True)
    ]

    def wrap(layer: nn.Layer) -> nn.Layer:
        """One gradient per block of tokens and a separate W pass, where the options ask for them."""
        if options.block_count > 1:
            layer = BlockGradients(layer, options.block_count // options.cp_size)
        return SplitBackward(layer) if plan.has_weight_passes else layer

    units = units_of(
        groups,
        placement.ranks,
        rank,
        ranks=mesh.sharding.size,
        dtype=options.storage_dtype,
        recompute=options.recompute,
        meter=mesh.world.meter,
        wrap=wrap,
    )
    model = (OverlappedModel if options.overlap else ShardedModel)(
        units, options.stage, mesh.sharding, options.exact
    )
    model.experts = experts.units
    return model


def make_pipeline(model: ShardedModel, placement: Placement, mesh: Mesh, plan: PipelinePlan) -> Pipeline:
    """Give each of this rank's pipeline stages its units."""
    of_units = [stage for stage in placement.stages if plan.stage_ranks[stage] == mesh.pipeline.rank]
    firsts = {stage: of_units.index(stage) for stage in of_units}
    stages = {
        stage: model.part(slice(first, first + of_units.count(stage))) for stage, first in firsts.items()
    }
    return Pipeline(stages, plan.stage_ranks, mesh.pipeline, plan.has_weight_passes)


def workload_of(
    groups: list[list[ChainLink]], rules: Mapping[str, Rule], ranks: int, options: EngineOptions
) -> Workload:
    """The cost formulas' inputs for a rank that holds these units, and shares them among `ranks`."""
    mixtures = [
        m for group in groups for link in group for m in mixtures_in(link.layer) if options.ep_size > 1
    ]
    in_experts = expert_parameters(*mixtures)
    dense = [[p for p in parameters_of(group) if p not in in_experts] for group in groups]
    own_experts = [
        [
            p
            for name, p in m.experts.named_parameters().items()
            if int(name.split(".")[0]) < m.count // options.ep_size
        ]
        for m in mixtures
    ]
    experts = _workload(own_experts, rules, ranks // options.ep_size, options) if mixtures else None
    return replace(_workload(dense, rules, ranks, options), experts=experts)


def _workload(
    units: list[list[nn.Parameter]], rules: Mapping[str, Rule], ranks: int, options: EngineOptions
) -> Workload:
    trained = frozen = state = gathered = 0
    for parameters in units:
        optimizers = {p: rules[p.name].optimizer for p in parameters if not p.frozen}
        size = sum(p.size for p in optimizers)
        trained += size
        frozen += sum(p.size for p in parameters) - size
        state += sum(p.size * len(optimizer.state_names) for p, optimizer in optimizers.items())
        if whole := [optimizer for optimizer in optimizers.values() if not optimizer.elementwise]:
            gathered += size * (2 + len({name for optimizer in whole for name in optimizer.state_names}))
    arrays = state / max(trained, 1) + bool(options.ema)
    return Workload(trained, ranks, options.precision, arrays, 1, options.exact, frozen, gathered)


def summarize_units(model: ShardedModel, placement: Placement, mesh: Mesh) -> list[UnitSummary]:
    groups = zip(placement.groups_of(mesh.pipeline.rank), model.units, strict=True)
    units = [
        (inner, tuple(link.name for link in group)) for group, outer in groups for inner in with_inner(outer)
    ]
    units += [(experts, ()) for experts in model.experts]
    return [
        UnitSummary(
            each.unit.name,
            layers,
            tuple(parameter.name for parameter in each.unit.layout.parameters),
            each.unit.layout.size,
            each.owned,
        )
        for each, layers in units
    ]

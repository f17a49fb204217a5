"""Build what an Engine works with: check the request, cut the model, and put each unit in its stage."""

from collections import Counter
from dataclasses import dataclass

from minitrain import nn, validation
from minitrain.comm import Communicator
from minitrain.comm.mesh import Mesh
from minitrain.comm.shared_errors import on_each_rank
from minitrain.engine.full_tensors import FullTensors
from minitrain.engine.grouping import buffers_of, chain_of, units_of
from minitrain.engine.guards import memory, ownership
from minitrain.engine.guards.ranks import model_facts, require_agreement
from minitrain.engine.outputs import Head
from minitrain.engine.placement import advise_on_cutting, place, require_fit
from minitrain.engine.precision import master_dtype, storage_dtype
from minitrain.errors import UsageError, warn
from minitrain.meter.formulas import STORAGE_BYTES, Workload
from minitrain.nn.arrays import Array
from minitrain.optim import Optimizer
from minitrain.optim.check_optimizer import doubt_about
from minitrain.parallel.pipeline import OneStage, Pipeline
from minitrain.parallel.running_averages import Observations, require_one_use
from minitrain.parallel.schedules import SCHEDULES
from minitrain.parallel.sharded_model import STAGES, ShardedModel
from minitrain.parallel.sharded_optimizer import ShardedOptimizer
from minitrain.parallel.slicing import Slicing
from minitrain.parallel.tied_weights import with_inner

BUCKET_SIZE = 512 * 1024


@dataclass(frozen=True)
class UnitSummary:
    name: str
    layers: tuple[str, ...]
    parameters: tuple[str, ...]
    size: int  # Of its flat buffer, padding included.
    owned: slice  # The part of that which this rank updates.


class Spread:
    """Weights, gradients and activations travel on `mesh`, and all else on `aside`. Ranks must agree on `facts` too."""

    def __init__(
        self,
        model: nn.Layer,
        rule: Optimizer,
        comm: Communicator,
        facts: dict[str, object],
        *,
        stage: str,
        precision: str,
        exact: bool,
        bucket_size: int,
        recompute: bool,
        overlap: bool,
        l2: float,
        ema: float,
        tp_size: int,
        pp_size: int,
        pipeline: str,
        slices: int | None,
        split_logits: bool,
        example: Array | None,
    ) -> None:
        validation.require("the model", model, isinstance(model, nn.Layer), "an instance of nn.Layer")
        validation.require(
            "the optimiser", rule, isinstance(rule, Optimizer), "an instance of optim.Optimizer"
        )
        validation.one_of("stage", stage, STAGES)
        validation.one_of("precision", precision, STORAGE_BYTES)
        bucket_size = validation.whole_number("bucket_size", bucket_size, least=0)
        l2, ema = validation.amount("l2", l2), validation.share("ema", ema)
        tp_size, pp_size = (
            validation.whole_number("tp_size", tp_size, 1),
            validation.whole_number("pp_size", pp_size, 1),
        )
        validation.one_of("pipeline", pipeline, SCHEDULES)
        slices = slices_for(slices, tp_size, exact)
        if exact and comm.collectives != "ordered":
            raise UsageError("an exact run needs a Communicator with ordered collectives")
        if (doubt := doubt_about(rule)) and comm.rank == 0:
            warn(doubt)
        self.storage_dtype, self.master_dtype = storage_dtype(precision), master_dtype(precision)

        ownership.disown(model)
        model.prepare(self.master_dtype)
        facts = facts | {"stage": stage, "precision": precision, "exact": exact, "bucket_size": bucket_size}
        facts |= {"overlap": overlap, "l2": l2, "ema": ema, "the optimiser": rule.describe()}
        facts |= {"tp_size": tp_size, "pp_size": pp_size, "pipeline": pipeline, "slices": slices}
        facts |= {"recompute": recompute} | model_facts(model)
        require_agreement(comm.with_own_counters(), facts, "Every rank must build the same Engine")
        links, bucket_elements = chain_of(model), bucket_size // self.storage_dtype.itemsize
        for buffer, uses in Counter(buffers_of(links)).items():
            require_one_use(buffer, uses)
        require_fit(model, comm.size, tp_size, pp_size, slices, bucket_elements, exact)

        self.mesh = mesh = Mesh(comm, tp_size, pp_size)
        self.aside = aside = mesh.with_own_counters()
        slicing = Slicing(slices, tp_size, mesh.tensor)
        if pp_size > 1:  # Every rank must cut the chain in the same places.
            example = aside.world.all_gather_objects(example if comm.rank == 0 else None)[0]
        self.placement = placed = place(
            model, slicing, pp_size, bucket_elements, exact=exact, example=example
        )
        groups, sizes = placed.groups_of(mesh.pipeline.rank), placed.unit_sizes(mesh.pipeline.rank)
        work = Workload(sum(sizes), mesh.data.size, precision, len(rule.state_names) + bool(ema), exact=exact)
        on_each_rank(
            aside.world, lambda: memory.require_memory(stage, work, max(sizes), comm.ranks_on_machine)
        )
        if comm.rank == 0 and mesh.data.size > 1:
            advise_on_cutting(stage, links)
        if comm.rank == 0 and tp_size > 1 and not placed.describe()["split"]:
            warn(f"no layer of this model can be cut into {slices} slices, so all of it stays replicated")

        ownership.release(model)
        ownership.release(placed.model)
        units = units_of(
            placed.groups,
            placed.stages,
            mesh.pipeline.rank,
            ranks=mesh.data.size,
            dtype=self.storage_dtype,
            recompute=recompute,
            meter=comm.meter,
        )
        self.model = _kind_of_model(overlap)(units, stage, mesh.data, exact)
        self.optimizer = ShardedOptimizer(self.model, rule, aside, l2=l2, ema=ema)
        self.tensors = FullTensors(placed, self.optimizer, aside)
        self.observations = Observations([b for group in groups for b in buffers_of(group)], aside.data)
        self.pipeline = (
            Pipeline(self.model, mesh.pipeline, SCHEDULES[pipeline], self.observations)
            if pp_size > 1
            else OneStage(self.model, self.observations)
        )
        self.head = Head(placed.groups[-1][-1].layer, split_logits)
        self.custody = ownership.Ownership(placed.model, model)
        self.summaries = [
            UnitSummary(
                inner.unit.name,
                tuple(link.name for link in group),
                tuple(parameter.name for parameter in inner.unit.layout.parameters),
                inner.unit.layout.size,
                inner.owned,
            )
            for group, outer in zip(groups, self.model.stages, strict=True)
            for inner in with_inner(outer)
        ]


def slices_for(slices: int | None, tp_size: int, exact: bool) -> int:
    if slices is None and exact and tp_size > 1:
        raise UsageError(
            "--exact with --tp-size needs --slices, since its default depends on the number of ranks"
        )
    return tp_size if slices is None else validation.whole_number("slices", slices, least=1)


def _kind_of_model(overlap: bool) -> type[ShardedModel]:
    if not overlap:
        return ShardedModel
    from minitrain.parallel.overlap import OverlappedModel

    return OverlappedModel

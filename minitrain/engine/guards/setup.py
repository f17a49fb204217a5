"""What is refused, or warned of, while an Engine is built."""

from collections import Counter

from minitrain import nn, validation
from minitrain.comm import Communicator
from minitrain.comm.mesh import Mesh
from minitrain.comm.shared_errors import on_each_rank
from minitrain.engine.grouping import buffers_of, chain_of
from minitrain.engine.guards import memory
from minitrain.engine.guards.mesh import advise_on_cutting, advise_on_whole_windows
from minitrain.engine.guards.ranks import model_facts, require_agreement
from minitrain.engine.options import EngineOptions
from minitrain.engine.placement import Placement
from minitrain.engine.scheduling import schedule_name
from minitrain.errors import UsageError, warn
from minitrain.meter.formulas import Workload
from minitrain.optim import Optimizer
from minitrain.parallel.running_averages import require_one_use


def check_arguments(
    model: nn.Layer, optimizer: Optimizer, comm: Communicator, options: EngineOptions
) -> None:
    validation.require("the model", model, isinstance(model, nn.Layer), "an instance of nn.Layer")
    validation.require(
        "the optimiser", optimizer, isinstance(optimizer, Optimizer), "an instance of optim.Optimizer"
    )
    if options.exact and comm.collectives != "ordered":
        raise UsageError("an exact run needs a Communicator with ordered collectives")


def check_model(model: nn.Layer, optimizer: Optimizer, comm: Communicator, options: EngineOptions) -> None:
    """For a model that is prepared. Collective."""
    facts = vars(options) | {
        "pipeline": schedule_name(options.pipeline),
        "the optimiser": optimizer.describe(),
    }
    require_agreement(
        comm.with_own_counters(), facts | model_facts(model), "Every rank must build the same Engine"
    )
    for buffer, uses in Counter(buffers_of(chain_of(model))).items():
        require_one_use(buffer, uses)


def check_placement(
    model: nn.Layer, placement: Placement, work: Workload, mesh: Mesh, options: EngineOptions
) -> None:
    """Before any weights are allocated. Collective."""
    world, sizes = mesh.world, placement.unit_sizes(mesh.pipeline.rank)
    on_each_rank(
        world, lambda: memory.require_memory(options.stage, work, max(sizes), world.ranks_on_machine)
    )
    if world.rank == 0 and mesh.sharding.size > 1:
        advise_on_cutting(options.stage, chain_of(model))
    if world.rank == 0 and options.cp_size > 1:
        advise_on_whole_windows(model)
    if world.rank == 0 and options.tp_size > 1 and not placement.describe()["split"]:
        warn(f"no layer of this model can be cut into {options.slices} slices, so all of it stays replicated")

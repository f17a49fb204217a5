"""What an Engine holds, how that is built, and how weights and checkpoints go in and out."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.engine import building, checkpoints
from minitrain.engine.full_tensors import FullTensors
from minitrain.engine.grouping import buffers_of
from minitrain.engine.guards import ownership, setup
from minitrain.engine.guards.loop import LoopGuard
from minitrain.engine.guards.optimizer import checked_rules
from minitrain.engine.options import EngineOptions
from minitrain.engine.outputs import ModelOutputs
from minitrain.engine.scheduling import PipelinePlan
from minitrain.errors import UsageError
from minitrain.machine import prepare_process
from minitrain.meter.formulas import Workload
from minitrain.nn.arrays import Array
from minitrain.nn.experts import mixtures_in
from minitrain.optim import Adam, Optimizer
from minitrain.optim.loss_scale import LossScale
from minitrain.parallel.running_averages import BatchStatistics
from minitrain.parallel.sharded_optimizer import ShardedOptimizer
from minitrain.runs.folder import checkpoint_path
from minitrain.runs.resume import require_same_optimizer


@dataclass
class Position:
    """How far training has come. With the tensors and the loss scale, this is all of its state."""

    step: int = 0
    updates: int = 0  # The steps that were not skipped.
    hopeless_steps: int = 0  # Skipped ones in a row that a lower loss scale cannot explain.


class TrainingState:
    """The part of an Engine that lasts from step to step. Every method is collective."""

    def __init__(
        self,
        model: nn.Layer,
        optimizer: Optimizer | None = None,
        *,
        comm: Communicator | None = None,
        example: Array | None = None,
        **options: Any,
    ) -> None:
        """`options` are the fields of `EngineOptions`."""
        prepare_process()
        self.options = chosen = EngineOptions(**options)
        self.model = model
        self.optimizer = optimizer = Adam() if optimizer is None else optimizer
        self.comm = comm = comm or Communicator()
        self.position = Position()
        self.loss_scale = LossScale(chosen.loss_scale) if chosen.loss_scale else None
        self.loads = 0  # How often `load_weights` has changed the weights without a step.
        setup.check_arguments(model, optimizer, comm, chosen)
        ownership.disown(model)
        model.prepare(chosen.master_dtype)
        setup.check_model(model, optimizer, comm, chosen)
        self.has_experts = bool(mixtures_in(model))
        self._rules = rules = checked_rules(optimizer, model, warns=comm.rank == 0)

        # Decide which rank holds what.
        self._plan = plan = PipelinePlan(chosen.pipeline, chosen.pp_size, chosen.virtual_stages)
        self.mesh = mesh = building.make_mesh(model, comm, plan, chosen)
        self._placement = placement = building.place_model(model, mesh, plan, chosen, example)
        # The same groups with counters of their own, for all traffic but weights, gradients and activations.
        self._bookkeeping = bookkeeping = mesh.with_own_counters()
        self.bookkeeping = bookkeeping.world
        setup.check_placement(model, placement, self._workload(mesh.pipeline.rank), bookkeeping, chosen)

        # Allocate this rank's part, and fill it.
        given = ownership.release(model)
        ownership.release(placement.model)
        self._model = building.shard_model(placement, mesh, plan, chosen)
        self._pipeline = (
            building.make_pipeline(self._model, placement, mesh, plan) if chosen.pp_size > 1 else None
        )
        self._optimizer = ShardedOptimizer(self._model, rules, mesh, l2=chosen.l2, ema=chosen.ema)
        own_links = [link for group in placement.groups_of(mesh.pipeline.rank) for link in group]
        self._statistics = BatchStatistics(buffers_of(own_links), bookkeeping.data)
        self._outputs = ModelOutputs(placement.groups[-1][-1].layer, chosen.split_logits, self.has_experts)
        self._tensors = FullTensors(model, buffers_of(own_links), self._optimizer, bookkeeping)
        self._guard = LoopGuard(bookkeeping, ownership.Ownership(placement.model, model, given))
        self._tensors.initialize(chosen.seed, given)

    @property
    def units(self) -> list[building.UnitSummary]:
        """Which layers and parameters each unit holds, and which slice of its buffer this rank updates."""
        return building.summarize_units(self._model, self._placement, self.mesh)

    @property
    def placement(self) -> dict[str, Any]:
        """Each pipeline stage's "layers" and "rank", and the parameters that are "split" and "replicated"."""
        return self._placement.describe()

    @property
    def workload(self) -> Workload:
        """What the cost formulas need to know of the rank that holds the most, for one micro-batch per step."""
        return max(map(self._workload, range(self.options.pp_size)), key=lambda w: w.parameters + w.frozen)

    @property
    def reports(self) -> bool:
        """True on one rank of each replica that has the outputs, so that sums over all ranks count them once."""
        mesh = self.mesh
        return mesh.pipeline.rank == self._plan.stage_ranks[-1] and mesh.tensor.rank == mesh.context.rank == 0

    def require_weights(self) -> None:
        """Raise now what the first pass would, if the model's trained weights were left in another Engine."""
        self._guard.ownership.claim()

    def weights(self) -> dict[str, Array]:
        """A copy of the whole master weights and buffers by name, on every rank."""
        self._guard.ownership.claim()
        return {name: tensor.copy() for name, tensor in self._tensors.weights()}

    def weights_sha256(self) -> str:
        self._guard.ownership.claim()
        return self._tensors.sha256()

    def load_weights(self, named: Mapping[str, Array], part: str = "") -> None:
        """Take on weights and buffers as `weights` gives them: all, or those under the dotted name `part`."""
        self._guard.require_between_steps("load_weights")
        with self._guard.ownership.loading(part):
            self._tensors.load(named, part)
        self.loads += 1

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Inside this `with` block, the EMA takes the place of the weights."""
        if not self.options.ema:
            raise UsageError("there are no averaged weights without `ema`")
        with self._optimizer.averaged_weights(), self._guard.averaged_weights():
            yield

    def save(self, path: str | Path, notes: Mapping[str, Any] | None = None) -> None:
        """Write a checkpoint that any ZeRO stage and mesh can load. `notes` are kept with it, as JSON."""
        self._guard.require_between_steps("save")
        self._guard.ownership.claim()
        state = {
            "position": asdict(self.position),
            "loss_scale": self.loss_scale and asdict(self.loss_scale),
            "optimizer": self.optimizer.describe(),
        }
        checkpoints.save(self._tensors, checkpoint_path(path), state, notes or {})

    def load(
        self, path: str | Path, accept: Callable[[dict[str, Any]], None] | None = None
    ) -> dict[str, Any]:
        """Go on from a checkpoint, and return its notes. `accept` sees them first, and may raise to refuse."""
        self._guard.require_between_steps("load")
        path = checkpoint_path(path)

        def require_same_training(state: dict[str, Any]) -> None:
            if accept is not None:
                accept(state)
            require_same_optimizer(state.get("optimizer"), self.optimizer.describe(), path)

        with self._guard.ownership.loading():
            state = checkpoints.load(self._tensors, path, require_same_training)
        self.position = Position(**state["position"])
        if self.loss_scale and state["loss_scale"]:
            self.loss_scale = LossScale(**state["loss_scale"])
        self._guard.start_step()
        return state

    def _workload(self, pipeline_rank: int) -> Workload:
        groups = self._placement.groups_of(pipeline_rank)
        work = building.workload_of(groups, self._rules, self.mesh.sharding.size, self.options)
        return replace(work, backward_passes=1 + self._plan.has_weight_passes)

"""The Engine: forward, backward and update for any model, however it is spread over the ranks."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minitrain import nn, validation
from minitrain.comm import Communicator
from minitrain.engine import checkpoints
from minitrain.engine.building import BUCKET_SIZE, Spread, UnitSummary
from minitrain.engine.guards.loop import LoopGuard, Pass
from minitrain.engine.precision import as_input
from minitrain.errors import RunError, UsageError
from minitrain.machine import prepare_process
from minitrain.nn.arrays import Array
from minitrain.nn.kernels.half import is_half, narrow, widen
from minitrain.optim import Adam, Optimizer
from minitrain.optim.clipping import clip_factor
from minitrain.optim.loss_scale import LossScale
from minitrain.parallel.pipeline import Owed
from minitrain.parallel.tied_weights import add_tied_gradients
from minitrain.runs.folder import checkpoint_path
from minitrain.runs.resume import require_same_optimizer

_PATIENCE = 10  # Non-finite steps in a row that a lower loss scale cannot explain.


@dataclass
class Position:
    """How far training has come. With the tensors and the loss scale, this is all of its state."""

    step: int = 0
    updates: int = 0  # The steps that were not skipped.
    hopeless_steps: int = 0


class Engine:
    """Every rank builds the same Engine and calls the same methods in the same order; see docs/own-loop.md."""

    def __init__(
        self,
        model: nn.Layer,
        optimizer: Optimizer | None = None,
        *,
        stage: str = "zero3",
        precision: str = "fp32",
        seed: int = 0,
        comm: Communicator | None = None,
        exact: bool = False,
        bucket_size: int = BUCKET_SIZE,
        recompute: bool = False,
        overlap: bool = False,
        clip_norm: float | None = None,
        l2: float = 0.0,
        ema: float = 0.0,
        loss_scale: float | None = None,
        tp_size: int = 1,
        pp_size: int = 1,
        pipeline: str = "1f1b",
        slices: int | None = None,
        split_logits: bool = False,
        example: Array | None = None,
    ) -> None:
        prepare_process()
        self.model = model
        self.optimizer = Adam() if optimizer is None else optimizer
        self.comm = comm or Communicator()
        self.position = Position()
        self.loads = 0  # How often `load_weights` has changed the weights without a step.
        self.seed = validation.whole_number("seed", seed, least=0)
        self.clip_norm = validation.amount("clip_norm", clip_norm or 0)
        if loss_scale is None:  # Only fp16 needs one: bf16 has float32's range.
            loss_scale = LossScale.value if precision == "fp16" else 0
        self.loss_scale = LossScale(validation.scale("loss_scale", loss_scale)) if loss_scale else None
        self._spread = Spread(
            model,
            self.optimizer,
            self.comm,
            {"seed": self.seed, "clip_norm": self.clip_norm, "loss_scale": float(loss_scale)},
            stage=stage,
            precision=precision,
            exact=bool(exact),
            bucket_size=bucket_size,
            recompute=bool(recompute),
            overlap=bool(overlap),
            l2=l2,
            ema=ema,
            tp_size=tp_size,
            pp_size=pp_size,
            pipeline=pipeline,
            slices=slices,
            split_logits=split_logits,
            example=example,
        )
        self.mesh = self._spread.mesh
        # For all that is neither the model's tensors nor activations.
        self.bookkeeping = self._spread.aside.world
        self._spread.tensors.initialize(self.seed)
        self._referee = LoopGuard(self._spread.aside)
        self._summed = False

    def forward(
        self, x: Array | None, *, training: bool = True, indices: Array | None = None
    ) -> tuple[Any, Pass]:
        """The outputs for this rank's examples, and the cache for `backward`. None stands for no examples.

        In a pipeline only the last stage has outputs; the others get None.

        `indices` are the examples' places in the data set, which key dropout. By default the k-th micro-batch
        of a step, when they are dealt to the replicas in turn, has the same masks on any number of ranks.
        """
        spread, data = self._spread, self.mesh.data
        x = None if x is None else np.asarray(x)
        self._referee.before_forward(x, training, numbered=indices is not None)
        spread.custody.claim()
        spread.custody.require_same_arrays()
        examples = 0 if x is None else len(x)
        if x is not None and not examples:  # Only the model knows the shape of its empty outputs.
            x, indices = np.zeros((1, *x.shape[1:]), x.dtype), None
        if x is not None and indices is None:
            indices = ((self._referee.forwards * data.size + data.rank) << 32) + np.arange(len(x))
        draws: dict[str, int] = {}
        context = nn.Context(training, self.seed, self.position.step + 1 if training else 0, indices, draws)

        with _overflow_ignored():
            x = None if x is None else as_input(x, spread.master_dtype, spread.storage_dtype)
            y, caches = spread.pipeline.forward(x, context)
        draws.clear()  # A layer that runs its forward again in backward must get the same masks.
        outputs = None if y is None else spread.head.outputs(widen(y)[: None if examples else 0])

        cache = Pass(caches, examples, None if outputs is None else outputs.shape)
        if training:
            self._referee.after_forward(cache)
        return outputs, cache

    def backward(self, dy: Array | None, cache: Pass, *, mean_over: float = 1, last: bool = False) -> None:
        """Add this micro-batch's gradients to the step's, given dy = ∂L/∂outputs.

        The ranks' gradients are summed, so for a mean loss divide dy by the global batch size, or give that as
        `mean_over`. Marking the step's `last` micro-batch lets `overlap` start the sum during the pass.
        """
        spread = self._spread
        self._referee.backward(dy, cache, last)
        spread.custody.claim()
        with _overflow_ignored():
            if dy is not None:
                dy = spread.head.dy(dy) * float(self._scale / mean_over)
                dy = narrow(dy.astype(spread.master_dtype, copy=False), spread.storage_dtype)
            spread.pipeline.backward(Owed(dy, cache.caches, cache.examples, last))

    def update(self, lr: float, *, loss: float = 0.0) -> dict[str, Any]:
        """Sum the gradients over the ranks, clip them, update the weights, and zero the gradients.

        All ranks skip the update if the gradients overflowed, or if `loss`, the global one, is not finite.
        Returns "gradient_norm", "loss_scale" and "skipped", where they apply.
        """
        spread, scale, lr = self._spread, self._scale, validation.amount("lr", lr)
        self._referee.before_update()
        spread.custody.claim()
        spread.custody.require_same_frozen()
        record: dict[str, Any] = {}
        with _overflow_ignored():
            self._sum_gradients()
            self._referee.audit(lr, loss)
            finite, clip = math.isfinite(loss), 1.0
            if self.clip_norm:
                norm = record["gradient_norm"] = spread.optimizer.gradient_norm(scale)
                finite, clip = finite and math.isfinite(norm), clip_factor(norm, self.clip_norm)
            elif self.loss_scale or is_half(spread.storage_dtype):
                finite = spread.optimizer.gradients_are_finite(scale) and finite
            if finite:
                self.position.updates += 1
                spread.observations.update(self.position.updates)
                with self.comm.meter.span("update", "update"):
                    spread.optimizer.update(lr=lr, count=self.position.updates, loss_scale=scale, clip=clip)
                spread.optimizer.publish()
        if self.loss_scale:
            record["loss_scale"] = scale
            self.loss_scale.update(finite)
        self._start_next_step(hopeless=not finite and (scale == 1 or not math.isfinite(loss)))
        return record if finite else record | {"skipped": True}

    @property
    def units(self) -> list[UnitSummary]:
        """Which layers and parameters each unit holds, and which slice of its buffer this rank updates."""
        return self._spread.summaries

    @property
    def placement(self) -> dict[str, Any]:
        """Each pipeline stage's "layers", and the parameters that are "split" and "replicated" over its ranks."""
        return self._spread.placement.describe()

    @property
    def most_in_flight(self) -> int:
        """The most micro-batches whose activations this rank has held at once."""
        return self._spread.pipeline.most_in_flight

    def penalty(self) -> float:
        """The L2 term l2·½Σw², whose gradient `update` adds by itself."""
        if not self._spread.optimizer.l2:
            return 0.0
        with _overflow_ignored():
            return self._spread.optimizer.penalty()

    def gradients(self) -> dict[str, Array]:
        """The step's whole gradients by name, before clipping. Call it after the last `backward`."""
        spread = self._spread
        with _overflow_ignored():
            if self._referee.backwards:
                self._sum_gradients()
            gathered = spread.tensors.gather(
                spread.tensors.parameters, lambda unit: spread.optimizer.owned_gradient(unit, self._scale)
            )
            return dict(gathered)

    def weights(self) -> dict[str, Array]:
        """A copy of the whole master weights and buffers by name, on every rank."""
        self._spread.custody.claim()
        return {name: tensor.copy() for name, tensor in self._spread.tensors.weights()}

    def weights_sha256(self) -> str:
        self._spread.custody.claim()
        return self._spread.tensors.sha256()

    def load_weights(self, named: Mapping[str, Array], part: str = "") -> None:
        """Take on weights and buffers as `weights` gives them: all, or those under the dotted name `part`."""
        self._referee.require_between_steps("load_weights")
        self._spread.custody.claim()
        self._spread.tensors.load(named, part)
        self.loads += 1

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Inside this `with` block, the EMA takes the place of the weights."""
        if not self._spread.optimizer.ema:
            raise UsageError("there are no averaged weights without `ema`")
        with self._spread.optimizer.averaged_weights():
            self._referee.averaging = not self._referee.averaging
            try:
                yield
            finally:
                self._referee.averaging = not self._referee.averaging

    def save(self, path: str | Path, notes: Mapping[str, Any] | None = None) -> None:
        """Write a checkpoint that any stage and rank count can load. `notes` are kept with it, as JSON."""
        self._referee.require_between_steps("save")
        self._spread.custody.claim()
        state = {
            "position": asdict(self.position),
            "loss_scale": self.loss_scale and asdict(self.loss_scale),
            "optimizer": self.optimizer.describe(),
        }
        checkpoints.save(self._spread.tensors, checkpoint_path(path), state, notes or {})

    def load(
        self, path: str | Path, accept: Callable[[dict[str, Any]], None] | None = None
    ) -> dict[str, Any]:
        """Go on from a checkpoint, and return its notes. `accept` sees them first, and may raise to refuse."""
        self._referee.require_between_steps("load")
        self._spread.custody.claim()
        path = checkpoint_path(path)
        state = checkpoints.inspect(self._spread.tensors, path)
        if accept is not None:
            accept(state)
        require_same_optimizer(state.get("optimizer"), self.optimizer.describe(), path)
        checkpoints.load(self._spread.tensors, path)
        self.position = Position(**state["position"])
        if self.loss_scale and state["loss_scale"]:
            self.loss_scale = LossScale(**state["loss_scale"])
        self._referee.start_step()
        return state

    @property
    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def _sum_gradients(self) -> None:
        if not self._summed:
            self._spread.pipeline.drain()
            self._spread.model.before_update(after_last=self._referee.closed)
            add_tied_gradients(self._spread.model.all_stages, self.mesh.pipeline)
            self._summed = self._referee.closed = True

    def _start_next_step(self, hopeless: bool) -> None:
        self._spread.model.zero_gradients()
        self._spread.observations.clear()
        self._referee.start_step()
        self._summed = False
        position = self.position
        position.step += 1
        position.hopeless_steps = position.hopeless_steps + 1 if hopeless else 0
        if position.hopeless_steps >= _PATIENCE:
            raise RunError(
                f"the loss or its gradient has not been finite for {_PATIENCE} steps in a row, up to step "
                f"{position.step}. Try a lower --lr, --clip-norm, or a wider --precision"
            )


def _overflow_ignored() -> AbstractContextManager[object]:
    """`update` looks for it, on all ranks together."""
    return np.errstate(over="ignore", invalid="ignore")

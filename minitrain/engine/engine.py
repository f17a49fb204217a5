"""The Engine: forward, backward and update for any model, however it is spread over the ranks.

`self._model` is this rank's units, each in its ZeRO stage; training_state.py builds it. The `with self._guard`
lines only turn mistakes in the caller's loop into errors, so read past them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from minitrain import validation
from minitrain.engine.guards.loop import overflow_ignored, require_progress
from minitrain.engine.micro_batch import MicroBatch, Pass, new_pass
from minitrain.engine.scores import Score, Scores, divisors
from minitrain.engine.training_state import TrainingState
from minitrain.nn.arrays import Array
from minitrain.nn.kernels.half import narrow
from minitrain.nn.losses import Loss
from minitrain.optim.clipping import clip_factor
from minitrain.parallel.pipeline import Pipeline
from minitrain.parallel.tied_weights import add_tied_gradients


class Engine(TrainingState):
    """Every rank builds the same Engine and calls the same methods in the same order; see docs/own-loop.md."""

    _after_last = False  # Whether this step's last backward pass has run, marked as such.
    _summed = False  # Whether this step's gradients are summed over the ranks.

    def forward(
        self,
        x: Array | None,
        *,
        training: bool = True,
        indices: Array | None = None,
        documents: Array | None = None,
    ) -> tuple[Any, Pass]:
        """The outputs for this rank's examples, and the cache for `backward`. None stands for no examples.

        In a pipeline, only the rank with the last pipeline stage has outputs; the others get None.
        """
        batch = MicroBatch(x, None, indices, documents)
        cache = self._new_pass(batch.copy() if training else batch, training, self._guard.forwards)
        with self._guard.forward(batch, cache):
            y, cache.caches = (self._pipeline or self._model).forward(cache.x, cache.context)
            return self._outputs.for_loss(y, cache), cache

    def backward(
        self, dy: Array | None, cache: Pass, *, mean_over: float | None = None, last: bool = False
    ) -> None:
        """Add this micro-batch's gradients to the step's, given dy = ∂L/∂outputs.

        The ranks' gradients are summed, so for a mean loss divide dy by the global batch size, or give that as
        `mean_over`. Marking the step's `last` micro-batch lets `overlap` start the sum during the pass.
        """
        with self._guard.backward(dy, cache, mean_over, last):
            divisor = 1 if mean_over is None else mean_over
            with self._around_backward(cache, self._guard.backwards, divisor):
                (self._pipeline or self._model).backward(
                    self._scaled(dy, cache, divisor), cache.caches, last=last
                )
            self._after_last = last

    def accumulate(
        self,
        micro_batches: Iterable[Sequence[Any]],
        loss: Loss,
        metrics: Mapping[str, Score] | None = None,
        *,
        mean_over: int | None = None,
        signal: int = 0,
    ) -> dict[str, Any]:
        """Run all of a step's passes for this replica's `micro_batches`, each (x, targets, indices, documents).

        Returns the global batch's mean "loss", metrics and added loss terms. To take the mean, the ranks count the
        examples or tokens first, unless `mean_over` gives the number of examples.
        """
        passes = [self._new_pass(b, True, n) for n, b in enumerate(self._guard.micro_batches(micro_batches))]
        scores = Scores(loss, metrics or {}, len(passes))
        if mean_over is None:
            examples, divide_by = divisors(passes, loss, self._bookkeeping.data)
        else:
            examples, divide_by = mean_over, [mean_over] * len(passes)

        def loss_gradient(number: int, y: Array | None) -> Array | None:
            each = passes[number]
            outputs = self._outputs.for_loss(y, each)
            doutputs = scores.add(number, outputs, each.targets) if each.examples else None
            return self._scaled(doutputs, each, divide_by[number])

        with self._guard.accumulate(len(passes)):
            if self._pipeline is None:
                for number, each in enumerate(passes):
                    y, caches = self._model.forward(each.x, each.context)
                    dy, y = loss_gradient(number, y), None
                    with self._around_backward(each, number, examples):
                        self._model.backward(dy, caches, last=each is passes[-1])
            else:
                self._run_schedule(self._pipeline, passes, loss_gradient, examples)
            self._after_last = True
            if self.mesh.tensor.rank == 0:
                scores.add_terms(passes, self.mesh.context.rank)
            return scores.means(self.bookkeeping, self.reports, signal)

    def update(self, lr: float, *, loss: float = 0.0) -> dict[str, Any]:
        """Sum the gradients over the ranks, clip them, update the weights, and zero the gradients.

        All ranks skip the update if a gradient is not finite, or if `loss`, the global one, is not.
        Returns "gradient_norm", "loss_scale" and "skipped", where they apply.
        """
        optimizer, position, scale = self._optimizer, self.position, self._scale
        lr, record = validation.amount("lr", lr), dict[str, Any]()
        with self._guard.update(lr, loss):
            self._sum_gradients()
            if self.options.clip_norm:
                norm = record["gradient_norm"] = optimizer.gradient_norm(scale)
                finite, clip = math.isfinite(norm), clip_factor(norm, self.options.clip_norm)
            else:
                finite, clip = optimizer.gradients_are_finite(scale), 1.0
            if finite := finite and math.isfinite(loss):
                position.updates += 1
                self._statistics.update(position.updates)
                with self.comm.meter.span("update", "update"):
                    optimizer.update(lr=lr, count=position.updates, loss_scale=scale, clip=clip)
                optimizer.publish()
            self._model.zero_gradients()
            self._statistics.clear()
            self._after_last = self._summed = False
            position.step += 1
        if self.loss_scale:
            record["loss_scale"] = scale
            self.loss_scale.update(finite)
        require_progress(position, hopeless=not finite and (scale == 1 or not math.isfinite(loss)))
        return record if finite else record | {"skipped": True}

    def gradients(self) -> dict[str, Array]:
        """The step's whole gradients by name, before clipping. Call it after the last `backward`."""
        with overflow_ignored():
            if self._guard.backwards:
                self._sum_gradients()
                self._guard.closed = True
            gathered = self._tensors.gather(
                self._tensors.parameters, lambda state: self._optimizer.owned_gradient(state, self._scale)
            )
            return dict(gathered)

    def penalty(self) -> float:
        """The L2 term l2·½Σw², whose gradient `update` adds by itself."""
        if not self.options.l2:
            return 0.0
        with overflow_ignored():
            return self._optimizer.penalty()

    @property
    def most_in_flight(self) -> float:
        """The most micro-batches whose activations this rank has held at once."""
        return max(self._guard.most_open, self._pipeline.most_in_flight if self._pipeline else 0)

    @property
    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def _run_schedule(
        self,
        pipeline: Pipeline,
        passes: list[Pass],
        loss_gradient: Callable[..., Array | None],
        examples: int,
    ) -> None:
        inputs = [(each.x, each.context) for each in passes]

        def around_backward(number: int) -> AbstractContextManager[None]:
            inputs[number] = None, passes[number].context
            return self._around_backward(passes[number], number, examples)

        instructions = self._plan.instructions(len(passes))[self.mesh.pipeline.rank]
        pipeline.run(instructions, inputs, loss_gradient, around_backward)

    def _new_pass(self, batch: MicroBatch, training: bool, number: int) -> Pass:
        """For the step's micro-batch `number` on this replica."""
        step = self.position.step + 1 if training else 0
        return new_pass(batch, step, number, self.mesh, self.options, needs_x=self.has_experts)

    def _scaled(self, doutputs: Array | None, each: Pass, divisor: float) -> Array | None:
        """The last layer's dy: that of the mean loss, times the loss scale, at the run's precision."""
        if doutputs is None or not each.examples:
            return each.idle_dy
        dy = self._outputs.from_loss(doutputs, each) * float(self._scale / divisor)
        return narrow(dy.astype(self.options.master_dtype, copy=False), self.options.storage_dtype)

    @contextmanager
    def _around_backward(self, each: Pass, number: int, global_examples: float) -> Iterator[None]:
        """Tell the layers what their own loss terms weigh, and then collect statistics such as BatchNorm's."""
        for term in each.context.loss_terms.values():
            term.gradient = self._scale * term.share * each.examples / max(global_examples, 1)
        if each.context.draws:
            each.context.draws.clear()  # A layer that runs its forward again must get the same masks.
        each.x = None  # The cache keeps it, if backward needs it.
        yield
        self._statistics.collect(number, each.examples)

    def _sum_gradients(self) -> None:
        """Once per step. A backward pass that was marked as the last has done most of it already."""
        if not self._summed:
            self._model.before_update(after_last=self._after_last)
            add_tied_gradients(self._model.all_units, self.mesh.pipeline)
            self._summed = True

"""Check a model of one's own at all four stages against a plain loop in one process."""

import copy
from collections.abc import Iterator
from functools import partial

import numpy as np

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.comm.supervision.launch import launch
from minitrain.comm.supervision.mpi_init import under_mpirun
from minitrain.engine.engine import Engine
from minitrain.engine.precision import as_input
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.checks.relative_error import relative_error
from minitrain.nn.losses import Loss
from minitrain.optim import SGD
from minitrain.parallel.sharded_model import STAGES
from minitrain.validation import whole_number

_LR, _TOLERANCE = 0.01, 1e-9

Tensors = Iterator[tuple[str, Array]]


def check_stages(
    model: nn.Layer,
    x: Array,
    targets: Array,
    *,
    loss: Loss = nn.cross_entropy,
    steps: int = 3,
    ranks: int = 2,
) -> dict[str, float]:
    """Return each stage's largest relative difference; raise AssertionError at the first tensor that differs.

    Copies of the model take `steps` steps of SGD on this one batch, in float64, with two micro-batches a rank.
    Under mpirun the job's ranks are used; otherwise `ranks` are started.
    """
    if not len(x) or len(x) != len(targets):
        raise UsageError(f"the check needs a batch, but got {len(x)} inputs and {len(targets)} targets")
    check = partial(_check, model, np.asarray(x), np.asarray(targets), loss, whole_number("steps", steps, 1))
    outcome = check(Communicator()) if under_mpirun() else launch(check, ranks=ranks)[0]
    if isinstance(outcome, str):
        raise AssertionError(outcome)
    return outcome


def _check(
    model: nn.Layer, x: Array, targets: Array, loss: Loss, steps: int, comm: Communicator
) -> dict[str, float] | str:
    pieces = np.array_split(np.arange(len(x)), 2 * comm.size)
    worst = dict.fromkeys(STAGES, 0.0)
    for stage in STAGES:
        engine = Engine(copy.deepcopy(model), SGD(), stage=stage, precision="fp64", bucket_size=0, comm=comm)
        spread = _on_engine(engine, x, targets, loss, steps, pieces[comm.rank :: comm.size])
        plain = _in_one_process(copy.deepcopy(model), x, targets, loss, steps, pieces)
        errors = {
            what: relative_error(ours, expected, floor=1e-3)
            for (what, ours), (_, expected) in zip(spread, plain, strict=True)
        }
        by_rank = comm.all_gather_objects(errors)
        for what in errors:
            error = float(np.max([each[what] for each in by_rank]))
            if not error <= _TOLERANCE:
                return (
                    f"{stage} on {comm.size} rank(s) differs from one process, first in {what} (relative error "
                    f"{error:.1e}). Does that layer keep state, draw from np.random, or overwrite its gradient?"
                )
            worst[stage] = max(worst[stage], error)
    return worst


def _on_engine(
    engine: Engine, x: Array, targets: Array, loss: Loss, steps: int, pieces: list[Array]
) -> Tensors:
    names = list(engine.model.named_parameters())
    for step in range(1, steps + 1):
        weights = engine.weights()
        yield from ((f"{name} before step {step}", weights[name]) for name in names)
        for indices in pieces:
            outputs, cache = engine.forward(x[indices] if len(indices) else None, indices=indices)
            engine.backward(None if outputs is None else loss(outputs, targets[indices])[1] / len(x), cache)
        gradients = engine.gradients()
        yield from ((f"the gradient of {name} in step {step}", gradients[name]) for name in reversed(names))
        engine.update(_LR)


def _in_one_process(
    model: nn.Layer, x: Array, targets: Array, loss: Loss, steps: int, pieces: list[Array]
) -> Tensors:
    model.initialize(0, np.float64)
    parameters, x = model.named_parameters(), as_input(x, np.dtype(float), np.dtype(float))
    for step in range(1, steps + 1):
        yield from ((name, parameter.data) for name, parameter in parameters.items())
        for indices in filter(len, pieces):
            outputs, cache = model.forward(x[indices], nn.Context(step=step, indices=indices, draws={}))
            model.backward(loss(outputs, targets[indices])[1] / len(x), cache)
        for name, parameter in reversed(parameters.items()):
            gradient = parameter.grad * (not parameter.frozen)
            yield name, gradient
            parameter.data -= _LR * gradient
            parameter.grad[...] = 0

"""Train a model here and its twin in PyTorch, and name the first tensor that differs."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from minitrain import nn, validation
from minitrain.comm import Communicator
from minitrain.comm.supervision.launch import launch
from minitrain.comm.supervision.mpi_init import under_mpirun
from minitrain.engine.guards.ownership import release
from minitrain.engine.options import EngineOptions, least_ranks
from minitrain.errors import UsageError, import_extra
from minitrain.interop.pytorch import update_causes
from minitrain.interop.pytorch.forward_causes import locate
from minitrain.interop.pytorch.layouts import layouts_of
from minitrain.interop.pytorch.state_dict import as_array
from minitrain.interop.pytorch.twin_steps import OurRun, Step, torch_cross_entropy, torch_step
from minitrain.interop.pytorch.twins import Twins, channels_first, paired
from minitrain.nn.arrays import Array
from minitrain.nn.checks.relative_error import relative_error
from minitrain.nn.losses import Loss
from minitrain.optim import SGD, Optimizer

_MESH = ("tp_size", "slices", "pp_size", "pipeline", "virtual_stages", "cp_size", "context_blocks", "ep_size")


def check(
    model: nn.Layer,
    module: Any,
    x: Array,
    targets: Array,
    *,
    optimizer: Optimizer | None = None,
    torch_optimizer: Any = None,
    l2: float = 0.0,
    loss: Loss = nn.cross_entropy,
    torch_loss: Callable[[Any, Any], Any] = torch_cross_entropy,
    stage: str = "zero3",
    ranks: int | None = None,
    replicas: int = 1,
    steps: int = 3,
    tolerance: float = 1e-7,
    **mesh: Any,
) -> float:
    """Return the largest relative difference; raise AssertionError at the first that is over `tolerance`.

    Copies of both start from the module's weights and take `steps` steps on this one batch, in float64 and
    without dropout or a scheduler, at `torch_optimizer`'s rate. `x` is as the model takes it, so images are
    (N, H, W, C). `mesh` takes the Engine's options for one, such as `tp_size`. Under mpirun the job's ranks are
    used. Otherwise `ranks` are started: by default as many as the mesh needs, and at least two.
    """
    torch = import_extra("torch", "a check against PyTorch")
    if not isinstance(model, nn.Layer) or not isinstance(module, torch.nn.Module):
        raise UsageError("check takes a minitrain model, and then a torch.nn.Module")
    if (optimizer is None) != (torch_optimizer is None):
        raise UsageError("give both `optimizer` and `torch_optimizer`, or neither for plain SGD")
    comm = Communicator() if under_mpirun() else None
    if unknown := mesh.keys() - _MESH:
        raise UsageError(f"check has no option {min(unknown)}; for a mesh it takes {', '.join(_MESH)}")
    sizes = EngineOptions(**mesh)
    ranks = least_ranks(mesh) if ranks is None else ranks
    ranks = comm.size if comm else validation.whole_number("ranks", ranks, 1)
    our_replicas = max(ranks // (sizes.tp_size * sizes.pp_size * sizes.cp_size), 1)
    steps = validation.whole_number("steps", steps, 1)
    replicas = validation.whole_number("replicas", replicas, 1)
    tolerance, x, targets = validation.amount("tolerance", tolerance), as_array(x), as_array(targets)
    if not len(x) == len(targets) >= max(our_replicas, replicas):
        raise UsageError(
            f"the check needs an example for each rank and replica, but got {len(x)} inputs and {len(targets)} targets"
        )
    is_tokens = x.dtype.kind in "iu" and x.dtype != np.uint8 and x.ndim != 4
    x = x.astype(np.int64 if is_tokens else np.float64)
    targets = targets.astype(np.float64) if targets.dtype.kind == "f" else targets

    torch_optimizer = torch_optimizer or torch.optim.SGD(module.parameters(), lr=0.01)
    module, torch_optimizer = _their_copy(module, torch_optimizer)
    twins = paired(_our_copy(model), module, layouts_of(model, x.shape[1:]))
    at_start, lr = copy.deepcopy(twins), float(torch_optimizer.param_groups[0]["lr"])
    run = OurRun(
        _our_copy(model), twins.weights(), x, targets, loss, optimizer or SGD(), lr, l2, stage, steps, mesh
    )
    history = run.train(comm) if comm else launch(run.train, ranks=ranks)[0]

    worst = 0.0
    for number, ours in enumerate(history, start=1):
        with torch.enable_grad():
            theirs = torch_step(twins, run, torch_optimizer, torch_loss, replicas)
        for place, error, explain in _differences(twins, run, ours, theirs, torch_optimizer, replicas):
            worst = max(worst, error)
            if error > tolerance:
                cause = explain()
                if number == 1 and place == "the outputs":
                    place, cause = locate(at_start, run, our_replicas, replicas, tolerance)
                raise AssertionError(
                    f"{stage} on {ranks} rank(s) and PyTorch first differ in step {number}, in {place} (relative "
                    f"error {error:.1e})."
                    + (f" Likely cause: {cause}." if cause else "")
                    + "".join(f" Note: {note}." for note in twins.layouts.notes)
                )
    _require_movement(run, history[-1], tolerance)
    return worst


def _require_movement(run: OurRun, last: Step, tolerance: float) -> None:
    """Weights that hardly move agree, whatever the two optimisers do."""
    start = {name: run.start[name] for name in run.model.named_parameters()}
    moved = max(relative_error(last.weights[name], start[name], 0.1 * _largest(start)) for name in start)
    if moved < 100 * min(tolerance, 1e-7):
        raise UsageError(
            f"at a rate of {run.lr:g} the weights move by {moved:.0e}, too little to compare the updates; "
            "give torch_optimizer a higher rate"
        )


def _differences(
    twins: Twins, run: OurRun, ours: Step, theirs: Step, torch_optimizer: Any, replicas: int
) -> Iterator[tuple[str, float, Callable[[], str]]]:
    """Each place, its error and a way to explain it, in the order in which a step computes them."""
    error = min(relative_error(way, theirs.outputs) for way in (ours.outputs, channels_first(ours.outputs)))
    cause = "smaller differences have grown, or the run diverges; try a lower rate"
    yield "the outputs", error, lambda: cause
    error = relative_error(np.array(ours.loss), np.array(theirs.loss), 1e-4)
    yield "the loss", error, partial(update_causes.of_loss, ours.loss, theirs.loss, len(run.x) // replicas)

    # Some gradients are truly zero, such as a bias's ahead of a BatchNorm. What is left is rounding, which Adam
    # makes large, so small tensors are measured against a share of the model's largest entry.
    names, floor = list(twins.model.named_parameters()), 1e-4 * _largest(theirs.gradients)
    for name in reversed(names):
        error = relative_error(ours.gradients[name], theirs.gradients[name], floor)
        yield f"the gradient of {twins.label(name)}", error, partial(update_causes.of_gradient, twins, name)
    floor = 0.1 * _largest({name: theirs.weights[name] for name in names})
    for name in twins.model.named_buffers():
        error = relative_error(ours.weights[name], theirs.weights[name], floor)
        yield twins.label(name), error, partial(update_causes.of_statistic, twins, name)
    for name in names:
        error = relative_error(ours.weights[name], theirs.weights[name], floor)
        explain = partial(update_causes.of_weight, twins, name, run, torch_optimizer)
        yield f"the updated {twins.label(name)}", error, explain


def _largest(tensors: dict[str, Array]) -> float:
    return max(float(np.abs(tensor).max()) for tensor in tensors.values())


def _our_copy(model: nn.Layer) -> nn.Layer:
    model = copy.deepcopy(model)
    release(model)
    for layer in model.named_layers().values():
        if isinstance(layer, nn.Dropout):
            layer.rate = 0
        _clear_dropout_rate(layer)
    return model


def _their_copy(module: Any, optimizer: Any) -> tuple[Any, Any]:
    """Copied together, the optimiser holds the copy's parameters. It starts afresh, as ours does."""
    import torch

    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if not held & {id(parameter) for parameter in module.parameters()}:
        raise UsageError("torch_optimizer holds none of the module's parameters")
    module, optimizer = copy.deepcopy((module, optimizer))
    module.to("cpu", torch.float64)
    optimizer.state.clear()
    for group in optimizer.param_groups:  # A scheduler has set "lr" to its first rate, which may be 0.
        group["lr"] = group.get("initial_lr", group["lr"])
    dropouts = tuple(kind for name, kind in vars(torch.nn).items() if "Dropout" in name)
    for inner in module.modules():
        if isinstance(inner, dropouts):
            inner.p = 0.0
        _clear_dropout_rate(inner)
    return module, optimizer


def _clear_dropout_rate(layer: Any) -> None:
    """Attention layers, on both sides, keep a rate of their own."""
    if isinstance(getattr(layer, "dropout", None), float):
        layer.dropout = 0.0

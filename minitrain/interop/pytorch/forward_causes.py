"""Where two forward passes first differ, found by listening to the layers of both, and the likely cause."""

from collections.abc import Callable
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.interop.pytorch.layouts import Layout
from minitrain.interop.pytorch.state_dict import as_array
from minitrain.interop.pytorch.twin_steps import OurRun, forward
from minitrain.interop.pytorch.twins import Twins, channels_first
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.checks.relative_error import relative_error
from minitrain.nn.layer import tensors_of

Call = tuple[str, Array, Array]  # The name of a layer's first parameter, its input, and its output.


def locate(twins: Twins, run: OurRun, ranks: int, replicas: int, tolerance: float) -> tuple[str, str]:
    """The place and the cause, for twins at their starting weights whose outputs differ. It uses them up."""
    once, again = (as_array(forward(twins.module, run.x)) for _ in range(2))
    if not np.isfinite(once).all():
        return "the outputs", "PyTorch's are not finite"
    if not np.array_equal(once, again):
        cause = "the module draws random numbers, as F.dropout does; nn.Dropout would be switched off"
        return "the outputs", cause
    # The first rank's examples lead the batch on both sides.
    x, their_x = (np.array_split(run.x, parts)[0] for parts in (ranks, replicas))
    ours, theirs = _listen(twins, run.start, x, their_x)
    shared, previous = min(len(x), len(their_x)), "the input"
    for name, our_input, our_output in ours:
        their_call = next((call for call in theirs if call[0] == name), None)
        if their_call is None or their_call[1].size * len(x) != our_input.size * len(their_x):
            continue  # Such as a position embedding, which PyTorch's side calls with the positions.
        theirs = [call for call in theirs if call is not their_call]
        layer, twin = twins.layers(name)
        title, (_, their_input, their_output) = f"layer {layer.name}", their_call
        channels, last = dict(twins.layouts.of(name).flattened), run.start[name].ndim - 1
        if not _agree(their_input, channels.get(0, 1), tolerance, our_input):
            cause = _between(our_input[:shared], their_input[:shared], previous, tolerance)
            return f"the input of {title}", cause
        is_their_output = partial(_agree, their_output, channels.get(last, 1), tolerance)
        if not is_their_output(our_output):
            if _is_transposed(layer, our_input, is_their_output):
                cause = f"a missed transpose of {twins.label(name)}; a Parameter declares one with torch_axes"
            else:
                cause = _settings(layer, twin, ranks, replicas)
            return f"the output of {title}", cause
        previous = title
    return "the outputs", f"what comes after {previous}, such as a softmax on one side only"


def _listen(twins: Twins, start: dict[str, Array], x: Array, their_x: Array) -> tuple[list[Call], list[Call]]:
    """The calls of the innermost layers that have parameters, on either side."""
    model = twins.model
    model.initialize(0, np.float64)
    for name, tensor in tensors_of(model).items():
        tensor.data[...] = start[name]
    ours: list[Call] = []
    theirs: list[Call] = []
    for layer in model.named_layers().values():
        name = next((parameter.name for parameter in layer.named_parameters().values()), "")
        if name and len(layer.named_layers()) == 1 and twins.layers(name)[0] is layer:
            _tap(layer, twins.layers(name)[1], name, ours, theirs)
    model.forward(x, nn.Context(step=1))
    forward(twins.module, their_x)
    return list(ours), theirs


def _tap(layer: nn.Layer, twin: Any, name: str, ours: list[Call], theirs: list[Call]) -> None:
    def our_forward(x: Array, context: nn.Context) -> tuple[Array, Cache]:
        y, cache = type(layer).forward(layer, x.copy(), context)
        ours.append((name, x.copy(), y.copy()))
        return y, cache

    def their_hook(_: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if inputs and hasattr(output, "detach"):
            theirs.append((name, as_array(inputs[0]), as_array(output)))

    if not list(twin.children()):
        vars(layer)["forward"] = our_forward
        twin.register_forward_hook(their_hook)


def _agree(theirs: Array, channels: int, tolerance: float, ours: Array) -> bool:
    """On the examples that both have. `channels` are those of a flattened image, and otherwise 1."""
    ours, theirs = ours[: len(theirs)], theirs[: len(ours)]
    if ours.ndim != 4:
        ours = Layout(flattened=[(-1, channels)]).to_torch(ours)
    return any(relative_error(way, theirs) <= tolerance for way in (ours, channels_first(ours)))


def _between(ours: Array, theirs: Array, previous: str, tolerance: float) -> str:
    ours, theirs = (np.sort(values.reshape(len(values), -1)) for values in (ours, theirs))
    if relative_error(ours, theirs) <= tolerance:
        return (
            "the flatten order: the values are the same, in another order. The module should flatten its "
            "(C, H, W) images as they are, with no permute, since the copied weights are in that order"
        )
    return f"what lies between {previous} and there, such as another activation, pooling or scaling"


def _is_transposed(layer: nn.Layer, x: Array, agrees: Callable[[Array], bool]) -> bool:
    """Whether some other order of the first parameter's axes gives PyTorch's output."""
    parameter = next(iter(layer.named_parameters().values()))
    weight = parameter.data
    for axes in permutations(range(weight.ndim)):
        parameter.data = np.ascontiguousarray(weight.transpose(axes))
        if parameter.data.shape == weight.shape and agrees(layer.forward(x, nn.Context(step=1))[0]):
            return True
    return False


def _settings(layer: nn.Layer, twin: Any, ranks: int, replicas: int) -> str:
    causes = []
    for setting in ("eps", "stride", "padding"):
        here, there = getattr(layer, setting, None), getattr(twin, setting, None)
        if here is not None and there is not None and there not in (here, (here, here), str(here).lower()):
            causes.append(f"its {setting} is {here} here and {there} in PyTorch")
    if isinstance(layer, nn.BatchNorm):
        if twin.training == layer.running_mean.frozen:
            causes.append(
                "one side uses its running statistics, being frozen or in eval(), and the other does not"
            )
        elif twin.training and ranks != replicas:
            causes.append(
                f"BatchNorm per replica: each of {ranks} rank(s) normalises its own examples, and PyTorch's side has "
                f"{replicas} replica(s). Give replicas={ranks}, as under DistributedDataParallel, or ranks={replicas}"
            )
    return "; and ".join(causes) or f"{type(layer).__name__} here computes something other than {twin!r}"

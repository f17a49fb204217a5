"""Watch every layer of a model through its passes, and say which of a layer's rules is broken.

Each layer's `forward` and `backward` are shadowed while it is watched. An inner layer returns before the
one around it, so the first to be blamed is the innermost.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from minitrain.errors import warn
from minitrain.nn.arrays import Array, arrays_in
from minitrain.nn.layer import Context, Layer


@dataclass
class Call:
    """One use of a layer in a forward pass."""

    layer: Layer
    x: Array
    context: Context
    y: Array


def title(layer: Layer, method: str) -> str:
    return f"{f'layer {layer.name}: ' if layer.name else ''}{type(layer).__name__}.{method}"


def same(a: Array, b: Array) -> bool:
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def is_differentiable(x: Array) -> bool:
    """Integers, such as an embedding's indices, have no gradient."""
    return x.dtype.kind not in "iub"


class Watch:
    """Raises AssertionError from the pass that breaks a rule. `calls` lists the uses of layers as they end."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._warned: set[object] = set()

    @contextmanager
    def over(self, model: Layer) -> Iterator[None]:
        layers = {id(layer): layer for layer in (model, *model.named_layers().values())}.values()
        own: list[dict[str, Any]] = [
            {key: vars(layer)[key] for key in ("forward", "backward") if key in vars(layer)}
            for layer in layers
        ]
        for layer in layers:
            vars(layer).update(
                forward=partial(self._forward, layer, layer.forward),
                backward=partial(self._backward, layer, layer.backward),
            )
        try:
            yield
        finally:
            for layer, methods in zip(layers, own, strict=True):
                del vars(layer)["forward"], vars(layer)["backward"]
                vars(layer).update(methods)

    def _forward(self, layer: Layer, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        given = [*arguments, *named.values()]
        if len(given) != 2 or not isinstance(given[0], np.ndarray) or not isinstance(given[1], Context):
            # A part with a signature of its own: its owner answers for it.
            return forward(*arguments, **named)
        who, context = title(layer, "forward"), given[1].snapshot()
        attributes = dict(vars(layer))
        with _unchanged(who, layer, "x", given[0]):
            result = forward(*arguments, **named)
        if not isinstance(result, tuple | list) or len(result) != 2 or result[0] is None:
            what = "nothing" if result is None else f"a {type(result).__name__}"
            raise AssertionError(f"{who} returned {what}; it must return the pair (y, cache)")

        for parameter in layer.named_parameters().values():
            if any(np.may_share_memory(kept, parameter.data) for kept in arrays_in(result[1])):
                advice = "so ZeRO-3 cannot free it; read it afresh in backward"
                self._warn(
                    parameter, f"{who} keeps {parameter.name}, or a view of it, in its cache, {advice}"
                )
        if self._uses(layer):  # The first call may build a table, once.
            for key, value in vars(layer).items():
                if isinstance(value, np.ndarray) and value is not attributes.get(key):
                    advice = (
                        "which the next forward pass overwrites; what backward needs belongs in the cache"
                    )
                    self._warn((id(layer), key), f"{who} sets self.{key}, {advice}")
        if isinstance(result[0], np.ndarray):
            self.calls.append(Call(layer, given[0], context, result[0].copy()))
        return result

    def _backward(self, layer: Layer, backward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        who, dy = title(layer, "backward"), next(iter([*arguments, *named.values()]), None)
        inputs = [call.x for call in self._uses(layer)]
        gradients = {parameter: parameter.grad for parameter in layer.named_parameters().values()}
        with _unchanged(who, layer, "dy", dy), _unchanged(who, layer, "x", inputs):
            dx = backward(*arguments, **named)
        for parameter, gradient in gradients.items():
            if parameter.grad is not gradient:
                raise AssertionError(
                    f"{who} replaced the grad of {parameter.name} by another array. In training, grad is a "
                    "view of a larger buffer: add to it in place, with +="
                )
        if dx is None and inputs and all(map(is_differentiable, inputs)):
            raise AssertionError(f"{who} returned nothing; it must return dx, or no layer before it trains")
        return dx

    def _uses(self, layer: Layer) -> list[Call]:
        return [call for call in self.calls if call.layer is layer]

    def _warn(self, subject: object, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warn(message)


@contextmanager
def _unchanged(who: str, layer: Layer, name: str, argument: object) -> Iterator[None]:
    copies = [(array, array.copy()) for array in arrays_in(argument)]
    weights = {parameter: parameter.data.copy() for parameter in layer.named_parameters().values()}
    yield
    if not all(same(array, copy) for array, copy in copies):
        raise AssertionError(
            f"{who} changed {name} in place, though other layers read it too: write {name} = {name} * …, "
            f"not {name} *= …"
        )
    for parameter, copy in weights.items():
        if not same(parameter.data, copy):
            raise AssertionError(f"{who} changed the values of {parameter.name}; only the optimiser may")

"""The rules that a layer must keep (docs/layers.md lists them), and which of them is broken.

`Rules` checks what costs next to nothing, and an Engine does that at every step. `Watch` adds what needs copies
of the arrays, for `check_gradients`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from minitrain.errors import UsageError, warn
from minitrain.nn.arrays import Array, arrays_in
from minitrain.nn.checks.wrapping import Wrapping
from minitrain.nn.forward_context import Context
from minitrain.nn.layer import Layer

OVERWRITTEN = (
    "which the next forward pass overwrites, in a pipeline or if the layer is used twice. "
    "What backward needs belongs in the cache"
)


class BrokenRule(UsageError, AssertionError):
    """Bad input to an Engine, and a failed assertion to a check."""


class Rules:
    """Runs the passes of `layer`. `suspects` are those in it whose code may be at fault; the first is named."""

    def __init__(self, layer: Layer, suspects: list[Layer]) -> None:
        self.suspects = suspects
        self.parameters = list(layer.named_parameters().values())

    def forward(self, run: Callable[[], Any]) -> tuple[Any, Any, list[tuple[Layer, str, Array]]]:
        """y, the cache, and each array that the pass has left on a layer, as (layer, attribute, array)."""
        attributes = [dict(vars(layer)) for layer in self.suspects]
        before = [parameter.data for parameter in self.parameters]
        result = run()
        if not isinstance(result, tuple | list) or len(result) != 2 or result[0] is None:
            what = "nothing" if result is None else f"a {type(result).__name__}"
            self._blame("forward", f"returned {what}; it must return the pair (y, cache)")
        self._require_same("forward", "data", before, "only the optimiser may change it")
        kept = [
            (layer, key, value)
            for layer, old in zip(self.suspects, attributes, strict=True)
            for key, value in vars(layer).items()
            if isinstance(value, np.ndarray) and value is not old.get(key)
        ]
        return result[0], result[1], kept

    def backward(self, run: Callable[[], Any]) -> Any:
        before = [parameter.grad for parameter in self.parameters]
        dx = run()
        self._require_same("backward", "grad", before, "add to it in place, with +=")
        return dx

    def refuse_dx(self, dx: object) -> None:
        what = "nothing" if dx is None else f"shape {np.shape(np.asarray(dx))}"
        self._blame(
            "backward", f"returned {what}; it must return dx, shaped as x, or no layer before it trains"
        )

    def _require_same(self, method: str, attribute: str, before: list[Array], advice: str) -> None:
        for parameter, array in zip(self.parameters, before, strict=True):
            if getattr(parameter, attribute) is not array:
                self._blame(
                    method,
                    f"replaced the {attribute} of {parameter.name} by another array, which training would "
                    f"never see; {advice}",
                )

    def _blame(self, method: str, fault: str) -> None:
        raise BrokenRule(f"{title(self.suspects[0], method)} {fault}")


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
    """Shadows every layer's passes. An inner layer returns first, so the first to be blamed is the innermost.

    `calls` lists the uses of layers as they end.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._warned: set[object] = set()

    @contextmanager
    def over(self, model: Layer) -> Iterator[None]:
        wrapping = Wrapping()
        for layer in model.named_layers().values():
            wrapping.wrap(layer, "forward", partial(self._forward, layer))
            wrapping.wrap(layer, "backward", partial(self._backward, layer))
        try:
            yield
        finally:
            wrapping.undo()

    def _forward(self, layer: Layer, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        given = [*arguments, *named.values()]
        if len(given) != 2 or not isinstance(given[0], np.ndarray) or not isinstance(given[1], Context):
            # A part with a signature of its own: its owner answers for it.
            return forward(*arguments, **named)
        who, context = title(layer, "forward"), given[1].snapshot()
        with _unchanged(who, layer, "x", given[0]):
            y, cache, kept = Rules(layer, [layer]).forward(lambda: forward(*arguments, **named))
        for parameter in layer.named_parameters().values():
            if any(np.may_share_memory(array, parameter.data) for array in arrays_in(cache)):
                advice = "so ZeRO-3 cannot free it; read it afresh in backward"
                self._warn(
                    parameter, f"{who} keeps {parameter.name}, or a view of it, in its cache, {advice}"
                )
        for _, key, _ in kept if self._uses(layer) else ():  # The first call may build a table, once.
            self._warn((id(layer), key), f"{who} sets self.{key}, {OVERWRITTEN}")
        if isinstance(y, np.ndarray):
            self.calls.append(Call(layer, given[0], context, y.copy()))
        return y, cache

    def _backward(self, layer: Layer, backward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        who, dy = title(layer, "backward"), next(iter([*arguments, *named.values()]), None)
        inputs, rules = [call.x for call in self._uses(layer)], Rules(layer, [layer])
        with _unchanged(who, layer, "dy", dy), _unchanged(who, layer, "x", inputs):
            dx = rules.backward(lambda: backward(*arguments, **named))
        if dx is None and inputs and all(map(is_differentiable, inputs)):
            rules.refuse_dx(dx)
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
        raise BrokenRule(
            f"{who} changed {name} in place, though other layers read it too: write {name} = {name} * …, "
            f"not {name} *= …"
        )
    for parameter, copy in weights.items():
        if not same(parameter.data, copy):
            raise BrokenRule(f"{who} changed the values of {parameter.name}; only the optimiser may")

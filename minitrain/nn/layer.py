"""What every layer is: a forward pass, a backward pass, and parameters found by name."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.checks.unnamed_parameters import refuse_hidden_parameters
from minitrain.nn.hyperparameters import call, public_settings
from minitrain.nn.parameter import Parameter, RunningAverage

Member = TypeVar("Member", "Layer", Parameter, RunningAverage)


@dataclass(frozen=True)
class Context:
    """What a forward pass may depend on besides its input: the mode, and the keys of its randomness."""

    training: bool = True
    seed: int = 0
    step: int = 0
    indices: Array | None = None  # Each example's position in the data set; by default 0, 1, 2, …
    draws: dict[str, int] | None = None  # How often each layer, by name, has drawn in this pass.

    def draw(self, name: str) -> tuple[int | str, ...]:
        """A key for random numbers that is new for each seed, step, layer name and use in this pass."""
        earlier = 0
        if self.draws is not None:
            earlier = self.draws.get(name, 0)
            self.draws[name] = earlier + 1
        return (self.seed, self.step, name, earlier) if earlier else (self.seed, self.step, name)

    def snapshot(self) -> "Context":
        """A copy that will draw what this one is about to."""
        return replace(self, draws=dict(self.draws or {}))


class Layer:
    """Subclass this, keep parameters and inner layers in attributes, and write `forward` and `backward`."""

    name = ""
    # Cleared on a model's first weighted layer, whose dx nobody reads. A layer is free to ignore it.
    needs_input_gradient = True
    # Set on a layer that should be a unit by itself: never opened up, and never grouped with its neighbours.
    is_unit = False

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """Return the output, and the cache that `backward` will need. Changes no state."""
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def backward(self, dy: Array, cache: Cache) -> Array:
        """Given dy = ∂L/∂y, add ∂L/∂p to each parameter's `grad` and return dx = ∂L/∂x. Leaves dy as it is."""
        raise NotImplementedError(f"{type(self).__name__} has no backward")

    def named_parameters(self) -> dict[str, Parameter]:
        """By dotted path. A tied parameter appears once, under its first name."""
        return self._find(Parameter)

    def named_buffers(self) -> dict[str, RunningAverage]:
        return self._find(RunningAverage)

    def named_layers(self) -> dict[str, "Layer"]:
        """This layer, under the name "", and all that it holds."""
        return self._find(Layer)

    def freeze(self) -> None:
        """Keep this layer's parameters and running statistics as they start, or as they are loaded."""
        for parameter in self.named_parameters().values():
            parameter.frozen = True
        for buffer in self.named_buffers().values():
            buffer.frozen = True

    def initialize(self, seed: int = 0, dtype: DTypeLike = np.float32) -> None:
        """Give every parameter its values and a zero gradient, for use without an Engine."""
        self.prepare(dtype)
        for parameter in self.named_parameters().values():
            parameter.data = parameter.initial_value(seed).astype(dtype, order="C")
            parameter.grad = np.zeros(parameter.shape, dtype)

    def prepare(self, dtype: DTypeLike) -> None:
        """Name everything, since names key the randomness, and reset the buffers."""
        refuse_hidden_parameters(self, self.named_parameters().values())
        for name, layer in self.named_layers().items():
            layer.name = name
        for name, parameter in self.named_parameters().items():
            parameter.name = name
        for name, buffer in self.named_buffers().items():
            buffer.name = name
            buffer.data = np.full(buffer.data.shape, buffer.initial, dtype)

    def __repr__(self) -> str:
        """The number of parameters, then a line for each layer, with its settings and its tensors' shapes."""
        parameters = self.named_parameters().values()
        first, *others = _outline(self, "", {})
        if total := sum(parameter.size for parameter in parameters):
            frozen = sum(parameter.size for parameter in parameters if parameter.frozen)
            first += f": {total:,} parameter{'s' * (total > 1)}" + (f", {frozen:,} frozen" if frozen else "")
        return "\n".join([first, *others])

    def _members(self) -> Iterator[tuple[str, object]]:
        yield from vars(self).items()

    def _find(self, kind: type[Member]) -> dict[str, Member]:
        return {name: member for name, member in _walk(self, "", set()) if isinstance(member, kind)}


def held(
    members: Iterable[tuple[object, object]],
) -> Iterator[tuple[str, Layer | Parameter | RunningAverage]]:
    """The layers, parameters and buffers among `members`, also inside lists and dicts, by relative path."""
    for key, member in members:
        if isinstance(member, Layer | Parameter | RunningAverage):
            yield str(key), member
        elif isinstance(member, dict | list | tuple):
            for path, inner in held(member.items() if isinstance(member, dict) else enumerate(member)):
                yield f"{key}.{path}", inner


def _walk(value: object, path: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    """`value` and every layer, parameter and buffer under it, once each."""
    if id(value) in seen:
        return
    seen.add(id(value))
    yield path, value
    if isinstance(value, Layer):
        for key, member in held(value._members()):
            yield from _walk(member, f"{path}.{key}".strip("."), seen)


def _outline(layer: Layer, path: str, seen: dict[int, str]) -> list[str]:
    """The lines of a repr. What is tied is described once, and after that by its first name."""
    seen[id(layer)] = path or "the model"
    settings = {key: repr(value) for key, value in public_settings(layer).items() if key not in vars(Layer)}
    lines, listed = [], set()
    for key, member in held(layer._members()):
        if key.startswith("layers.") and id(member) in listed:  # A Sequential holds each under two paths.
            continue
        listed.add(id(member))
        name, first_name = f"{path}.{key}".strip("."), seen.get(id(member))
        if isinstance(member, Layer):
            first, *others = [f"same as {first_name}"] if first_name else _outline(member, name, seen)
            lines += [f"{key}: {first}" if key else first, *others]
        elif isinstance(member, Parameter):
            seen.setdefault(id(member), name)
            settings[key] = first_name or f"{member.shape}{' frozen' * member.frozen}"
        else:
            settings |= {"momentum": repr(member.momentum), "debias": repr(member.debias)}
    return [call(type(layer).__name__, settings), *(f"  {line}" for line in lines)]


def is_plain(layer: Layer, kind: type[Layer]) -> bool:
    """Whether it is that container, or a subclass with no passes of its own, which would have to be run."""
    return isinstance(layer, kind) and (type(layer).forward, type(layer).backward) == (
        kind.forward,
        kind.backward,
    )


def unused_gradient(x: Array) -> Array:
    """Zeros shaped like x that take no memory: the dx of a layer whose `needs_input_gradient` is off."""
    return np.ndarray(x.shape, x.dtype, bytes(x.itemsize), strides=(0,) * x.ndim)


def as_floats(x: Array, like: Parameter) -> Array:
    """Integer inputs, such as raw pixels, in the parameter's type; any other array as it is."""
    return x.astype(like.data.dtype) if x.dtype.kind in "iub" else x

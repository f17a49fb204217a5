"""What every layer is: a forward pass, a backward pass, and parameters found by name."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from minitrain.nn.arrays import Array, Cache
from minitrain.nn.checks.unnamed_parameters import refuse_unnamed_parameters
from minitrain.nn.forward_context import Context
from minitrain.nn.hyperparameters import as_call, public_settings
from minitrain.nn.parameter import Parameter, RunningAverage

Member = TypeVar("Member", "Layer", Parameter, RunningAverage)


@dataclass(frozen=True)
class SplitRule:
    """How tensor-parallel ranks may share the features of a layer that has no weights.

    Its input is `parts` equal parts side by side, such as [Q | K | V]. Each part is `groups` groups of columns,
    and group g of the output needs only group g of each part. With None, each column is a group.
    """

    groups: int | None = None
    parts: int = 1


class Layer:
    """Subclass this, keep parameters and inner layers in attributes, and write `forward` and `backward`."""

    name = ""
    # Cleared on a model's first weighted layer, whose dx nobody reads. A layer is free to ignore it.
    needs_input_gradient = True
    # Set on a layer that should be a unit by itself: never opened up, and never grouped with its neighbours.
    is_unit = False
    # Set on a layer without weights whose every output depends on the input in the same place alone.
    is_elementwise = False
    # Set on a layer that treats each token of x (N, L, …) alone, so that it can run on a part of a window.
    is_tokenwise = False

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """Return the output, and the cache that `backward` will need. Changes no state."""
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def backward(self, dy: Array, cache: Cache) -> Array:
        """Given dy = ∂L/∂y, add ∂L/∂p to each parameter's `grad` and return dx = ∂L/∂x. Leaves dy as it is."""
        raise NotImplementedError(f"{type(self).__name__} has no backward")

    def split_rule(self) -> SplitRule | None:
        """Whether and how it can run on a share of its features, between two tensor-parallel Linear layers."""
        return SplitRule() if self.is_elementwise else None

    def keep_groups(self, first: int, count: int) -> None:
        """From now on the input has only `count` of the rule's `groups`, from number `first` on."""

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
        for tensor in tensors_of(self).values():
            tensor.frozen = True

    def reset_parameters(self) -> None:
        """Have the next Engine start from the initialisers, whatever `data` holds or another Engine has learned."""
        for tensor in tensors_of(self).values():
            tensor.trained = False
            tensor.ignore_data()

    def initialize(self, seed: int = 0, dtype: DTypeLike = np.float32) -> None:
        """Give every parameter its values and a zero gradient, for use without an Engine."""
        self.reset_parameters()
        self.prepare(dtype)
        for parameter in self.named_parameters().values():
            parameter.data = parameter.initial_value(seed).astype(dtype, order="C")
            parameter.grad = np.zeros(parameter.shape, dtype)

    def prepare(self, dtype: DTypeLike) -> None:
        """Name everything, since names key the randomness, and give the buffers their starting values."""
        refuse_unnamed_parameters(self, self.named_parameters().values())
        for name, layer in self.named_layers().items():
            layer.name = name
        for name, parameter in self.named_parameters().items():
            parameter.name = name
        for name, buffer in self.named_buffers().items():
            buffer.name = name
            buffer.restart(dtype)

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
        return {name: member for name, member in walk(self) if isinstance(member, kind)}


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


def members(layer: Layer) -> Iterator[tuple[str, Layer | Parameter | RunningAverage]]:
    """What the layer itself holds, by the keys that name them."""
    return held(layer._members())


def walk(
    layer: Layer, *, every_name: bool = False
) -> Iterator[tuple[str, Layer | Parameter | RunningAverage]]:
    """The layer and all that is under it, by path. What is tied comes under its first name, or under every name."""
    seen: set[int] = set()

    def visit(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        seen.add(id(value))
        yield path, value
        for key, member in members(value) if isinstance(value, Layer) else ():
            if id(member) not in seen:
                yield from visit(f"{path}.{key}".strip("."), member)
        if every_name:  # Only the layers above stay seen, in case one holds its parent.
            seen.remove(id(value))

    return visit("", layer)


def tensors_of(model: Layer) -> dict[str, Parameter | RunningAverage]:
    """The parameters and then the buffers, by name."""
    return {**model.named_parameters(), **model.named_buffers()}


def _outline(layer: Layer, path: str, seen: dict[int, str]) -> list[str]:
    """The lines of a repr. What is tied is described once, and after that by its first name."""
    seen[id(layer)] = path or "the model"
    settings = {key: repr(value) for key, value in public_settings(layer).items() if key not in vars(Layer)}
    lines = []
    for key, member in members(layer):
        name, first_name = f"{path}.{key}".strip("."), seen.get(id(member))
        if isinstance(member, Layer):
            first, *others = [f"same as {first_name}"] if first_name else _outline(member, name, seen)
            lines += [f"{key}: {first}" if key else first, *others]
        elif isinstance(member, Parameter):
            seen.setdefault(id(member), name)
            settings[key] = first_name or f"{member.shape}{' frozen' * member.frozen}"
        else:
            settings |= {"momentum": repr(member.momentum), "debias": repr(member.debias)}
    return [as_call(type(layer).__name__, settings), *(f"  {line}" for line in lines)]


def is_under(name: str, part: str) -> bool:
    """Whether a dotted name is that of `part` or of something in it. The part "" is the whole model."""
    return not part or name == part or name.startswith(f"{part}.")


def is_plain(layer: Layer, kind: type[Layer]) -> bool:
    """Whether it is that container, or a subclass with no passes of its own, which would have to be run."""
    own = type(layer)
    return isinstance(layer, kind) and (own.forward, own.backward) == (kind.forward, kind.backward)


def unused_gradient(x: Array) -> Array:
    """Zeros shaped like x that take no memory: the dx of a layer whose `needs_input_gradient` is off."""
    return np.ndarray(x.shape, x.dtype, bytes(x.itemsize), strides=(0,) * x.ndim)


def as_floats(x: Array, like: Parameter) -> Array:
    """Integer inputs, such as raw pixels, in the parameter's type; any other array as it is."""
    return x.astype(like.data.dtype) if x.dtype.kind in "iub" else x

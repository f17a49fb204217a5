"""A model and a PyTorch module that are meant to be the same, and which tensor of one is which of the other."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.errors import UsageError
from minitrain.interop.pytorch.layouts import Layouts
from minitrain.interop.pytorch.state_dict import as_array
from minitrain.nn.arrays import Array
from minitrain.nn.layer import tensors_of


@dataclass(frozen=True)
class Twins:
    model: nn.Layer
    module: Any
    layouts: Layouts
    keys: dict[str, str]  # The module's name for each of the model's tensors.

    def tensor(self, name: str) -> Any:
        return self.module.state_dict(keep_vars=True)[self.keys[name]]

    def ours(self, name: str, tensor: Any) -> Array:
        return self.layouts.of(name).from_torch(as_array(tensor))

    def weights(self) -> dict[str, Array]:
        """The module's present weights and statistics, as the model holds them."""
        state = self.module.state_dict()
        return {name: self.ours(name, state[key]) for name, key in self.keys.items()}

    def layers(self, name: str) -> tuple[nn.Layer, Any]:
        """Those that hold a tensor, on either side."""
        here, there = name.rpartition(".")[0], self.keys[name].rpartition(".")[0]
        return self.model.named_layers().get(here, self.model), self.module.get_submodule(there)

    def label(self, name: str) -> str:
        return name if self.keys[name] == name else f"{name} (PyTorch's {self.keys[name]})"


def paired(model: nn.Layer, module: Any, layouts: Layouts) -> Twins:
    """By name if both have the same names, and otherwise in the order in which they were declared."""
    first_names = layouts.first_names()
    statistics = {name.rpartition(".")[2] for name in model.named_buffers()} | {"running_mean", "running_var"}
    buffers = [key for key, _ in module.named_buffers() if key.rpartition(".")[2] in statistics]
    parameters = [key for key, _ in module.named_parameters()]
    keys: dict[str, str] = {}
    for kind, ours, theirs in (
        ("parameters", list(model.named_parameters()), parameters),
        ("running statistics", list(model.named_buffers()), buffers),
    ):
        by_name = {first_names.get(key, key): key for key in theirs}
        if len(ours) != len(theirs):
            alone = sorted({*ours} ^ {*theirs})
            raise UsageError(
                f"the model has {len(ours)} {kind} and the module {len(theirs)}, a tied one counting once. "
                f"These names are on one side only: {', '.join(alone[:8])}{', …' * (len(alone) > 8)}"
            )
        keys |= by_name if by_name.keys() == {*ours} else dict(zip(ours, theirs, strict=True))
    twins = Twins(model, module, layouts, keys)
    _require_same_shapes(twins)
    return twins


def _require_same_shapes(twins: Twins) -> None:
    state = twins.module.state_dict()
    for name, tensor in tensors_of(twins.model).items():
        axes = twins.layouts.of(name).axes or range(len(tensor.shape))
        expected, found = tuple(tensor.shape[axis] for axis in axes), tuple(state[twins.keys[name]].shape)
        if found != expected:
            is_transposed = sorted(found) == sorted(expected)
            raise AssertionError(
                f"minitrain and PyTorch differ before step 1, in the shape of {twins.label(name)}: it should be "
                f"{expected} in PyTorch, but is {found}."
                + " Likely cause: a missed transpose; a Parameter declares one with torch_axes."
                * is_transposed
            )


def channels_first(x: Array) -> Array:
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2)) if x.ndim == 4 else x

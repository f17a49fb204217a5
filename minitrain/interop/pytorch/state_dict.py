"""Weights to and from a PyTorch module."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.errors import UsageError, import_extra, warn
from minitrain.interop.pytorch.layouts import Layouts, layouts_of
from minitrain.interop.pytorch.weights_file import in_our_layouts
from minitrain.nn.arrays import Array
from minitrain.nn.layer import tensors_of


def to_state_dict(
    model: nn.Layer, weights: Mapping[str, Array], input_shape: Sequence[int] | None = None
) -> dict[str, Any]:
    """What an Engine's or a Trainer's `weights()` gives, for `load_state_dict` of a module with the same names."""
    torch = import_extra("torch", "to_state_dict")
    shapes = {name: tensor.shape for name, tensor in tensors_of(model).items()}
    for name, tensor in weights.items():
        if shapes.get(name) != np.shape(tensor):
            raise UsageError(f"the model has no tensor {name} of shape {np.shape(tensor)}")
    return {key: torch.from_numpy(a) for key, a in _layouts(model, input_shape).to_torch(weights).items()}


def from_state_dict(
    model: nn.Layer, state_dict: Mapping[str, Any], input_shape: Sequence[int] | None = None
) -> dict[str, Array]:
    """A module's `state_dict()`, for an Engine's or a Trainer's `load_weights`."""
    if not isinstance(state_dict, Mapping):
        raise UsageError(f"from_state_dict takes a module's state_dict(), not a {type(state_dict).__name__}")
    arrays = {key: as_array(tensor) for key, tensor in state_dict.items()}
    return dict(in_our_layouts(arrays, _layouts(model, input_shape)))


def _layouts(model: nn.Layer, input_shape: Sequence[int] | None) -> Layouts:
    layouts = layouts_of(model, input_shape)
    for note in layouts.notes:
        warn(note)
    return layouts


def as_array(tensor: Any) -> Array:
    """A copy. NumPy has no bfloat16, so what is narrower than float32 is widened."""
    if not hasattr(tensor, "detach"):
        return np.array(tensor)
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return np.array((tensor.float() if is_narrow else tensor).detach().cpu().numpy())

"""How PyTorch holds each tensor of a model: the order of its axes, of a flattened image, and its names.

A parameter knows its own axes. The rest depends on where it stands: images are (H, W, C) here and (C, H, W)
there, so whatever reads a flattened one has its entries in another order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.containers import Chain, Sequential
from minitrain.nn.images.convolution import Conv2d
from minitrain.nn.images.pooling import GlobalAvgPool
from minitrain.nn.layer import Layer, members, tensors_of, walk
from minitrain.nn.linear import Flatten, Linear
from minitrain.nn.lora import LoRA
from minitrain.nn.normalization import BatchNorm, LayerNorm, RMSNorm
from minitrain.nn.parameter import Parameter, RunningAverage
from minitrain.nn.residual import Residual, Shortcut


@dataclass(frozen=True)
class Layout:
    """The default is a tensor that is the same on both sides, and has one name."""

    axes: Sequence[int] = ()  # As in `Parameter.torch_axes`.
    flattened: Sequence[tuple[int, int]] = ()  # (axis, C) for our axes that run over a flattened image.
    aliases: Sequence[str] = ()  # The further names of a tied tensor.

    def to_torch(self, tensor: Array) -> Array:
        for axis, channels in self.flattened:
            tensor = _by_columns(tensor, axis, (-1, channels))
        return np.array(tensor.transpose(self.axes) if self.axes else tensor, order="C")

    def from_torch(self, tensor: Array) -> Array:
        tensor = tensor.transpose(np.argsort(self.axes)) if self.axes else tensor
        for axis, channels in self.flattened:
            tensor = _by_columns(tensor, axis, (channels, -1))
        return np.array(tensor, order="C")


def _by_columns(tensor: Array, axis: int, grid: tuple[int, int]) -> Array:
    """Write an axis into the rows of a grid, and read it by columns."""
    return tensor.take(np.arange(tensor.shape[axis]).reshape(grid).T.ravel(), axis)


@dataclass(frozen=True)
class Layouts:
    """Those of a whole model, with `notes` on what had to be assumed of a user's own layers."""

    by_name: Mapping[str, Layout]
    notes: Sequence[str] = ()

    def first_names(self) -> dict[str, str]:
        """For each further name of a tied tensor, the one under which we keep it."""
        return {alias: name for name in self.by_name for alias in self.of(name).aliases}

    def of(self, name: str) -> Layout:
        return self.by_name.get(name, Layout())

    def to_torch(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """A tied tensor comes under each of its names, as in a state dict."""
        converted = {name: self.of(name).to_torch(np.asarray(tensor)) for name, tensor in weights.items()}
        return {key: converted[name] for name in converted for key in (name, *self.of(name).aliases)}

    def as_json(self) -> dict[str, Any]:
        """Only what is not the default."""
        fields = {name: {k: v for k, v in asdict(self.of(name)).items() if v} for name in self.by_name}
        return {"tensors": {name: given for name, given in fields.items() if given}, "notes": self.notes}

    @staticmethod
    def from_json(record: Mapping[str, Any]) -> "Layouts":
        return Layouts({name: Layout(**given) for name, given in record["tensors"].items()}, record["notes"])


class InputShapeNeeded(UsageError):
    pass


def layouts_of(model: Layer, input_shape: Sequence[int] | None = None) -> Layouts:
    """`input_shape` is one example's. It matters only if the input may be flattened before any convolution."""
    tensors = tensors_of(model)
    names = {id(tensor): name for name, tensor in tensors.items()}
    aliases: dict[str, list[str]] = {name: [] for name in tensors}
    for path, tensor in walk(model, every_name=True):
        if id(tensor) in names and path != names[id(tensor)]:
            aliases[names[id(tensor)]].append(path)

    is_image = None if input_shape is None else len(input_shape) == 3
    uses: list[_Use] = []
    _follow(model, _Features(is_image, input_shape[-1] if input_shape else 1), uses)
    first_uses: dict[tuple[int, int], _Features] = {}
    for tensor, axis, used in uses:
        first_uses.setdefault((id(tensor), axis), used).join(used)
    convolves = any(isinstance(layer, Conv2d) for layer in model.named_layers().values())
    flattened: dict[str, dict[int, int]] = {name: {} for name in tensors}
    notes = {}
    for tensor, axis, used in uses:
        name, features = names[id(tensor)], used.leader()
        length = tensor.shape[axis]
        if not features.is_image or length == features.channels:
            continue
        if features.channels > 1 and length % features.channels == 0:
            flattened[name][axis] = features.channels
        if features.own_layer and (convolves or features.channels > 1):
            notes[name] = (
                f"what {features.own_layer} does is not known, so {name} is taken to read a flattened image of "
                f"{features.channels} channel(s)"
            )

    by_name = {}
    for name, tensor in tensors.items():
        axes = tensor.torch_axes if isinstance(tensor, Parameter) else None
        by_name[name] = Layout(axes or (), tuple(flattened[name].items()), tuple(aliases[name]))
        if isinstance(tensor, Parameter) and axes is None and len(tensor.shape) > 1:
            notes[name] = f"{name} declares no torch_axes, so its axes are left as they are"
    return Layouts(by_name, tuple(notes.values()))


@dataclass(eq=False)
class _Features:
    """The last axis of what passes from layer to layer."""

    is_image: bool | None  # Whether it is, or was flattened from, (H, W, C); None for an unknown input.
    channels: int = 1
    is_flat: bool = False
    own_layer: str = ""  # A user's layer that it passed, and that might have done anything.
    follows: "_Features | None" = None

    def leader(self) -> "_Features":
        return self.follows.leader() if self.follows else self

    def join(self, other: "_Features") -> "_Features":
        """Features that are added, or that meet one tied weight, need one order: an image's, if either has it."""
        ends = self.leader(), other.leader()
        follower, leader = sorted(
            ends, key=lambda end: (bool(end.is_image), end.is_flat, end.is_image is not None)
        )
        if follower is not leader:
            follower.follows = leader
        return leader


_Use = tuple[Parameter | RunningAverage, int, _Features]  # An axis of a tensor, and what it runs over.


def _follow(layer: Layer, features: _Features, uses: list[_Use]) -> _Features:
    """What leaves the layer, given what enters it. Adds the axes of its tensors to `uses`."""
    if isinstance(layer, Conv2d):
        return _Features(True, layer.weight.shape[3])
    if isinstance(layer, Shortcut):
        return _Features(features.is_image, features.channels + 2 * layer.extra_channels)
    if isinstance(layer, GlobalAvgPool):
        return _Features(False)
    if isinstance(layer, Flatten):
        _require_known(features)
        flat = _Features(features.is_image, features.channels, True, features.own_layer)
        return features if features.is_flat else flat
    if isinstance(layer, Linear):
        if features.own_layer:
            _require_known(features)
        # On an image that nothing has flattened, it mixes each pixel's channels.
        on_pixels = not features.is_flat and (
            not features.is_image or layer.weight.shape[0] == features.channels
        )
        outputs = _Features(features.is_image if on_pixels else False, layer.weight.shape[1])
        uses += [(layer.weight, 0, features), (layer.weight, 1, outputs)]
        uses += [(layer.bias, 0, outputs)] if layer.bias else []
        return outputs
    if isinstance(layer, BatchNorm | LayerNorm | RMSNorm):
        uses += [(parameter, 0, features) for parameter in layer.named_parameters().values()]
        uses += [(buffer, 0, features) for buffer in layer.named_buffers().values()]
        return features
    if isinstance(layer, LoRA):
        correction = _follow(layer.lora_b, _follow(layer.lora_a, features, uses), uses)
        return _follow(layer.base, features, uses).join(correction)
    if isinstance(layer, Residual):
        return _follow(layer.branch, features, uses).join(_follow(layer.shortcut, features, uses))
    return _follow_inner_layers(layer, features, uses)


def _follow_inner_layers(layer: Layer, features: _Features, uses: list[_Use]) -> _Features:
    inner = [member for _, member in members(layer) if isinstance(member, Layer)]
    if isinstance(layer, Sequential | Chain):
        inner = layer.links() if isinstance(layer, Chain) else list(layer.layers.values())
    is_known = type(layer).forward.__module__.startswith("minitrain.")
    # An embedding has its features last in PyTorch too.
    if is_known and not inner and layer.named_parameters():
        return _Features(False)
    own_layer = "" if is_known else f"your {type(layer).__name__}"
    features.own_layer = features.own_layer or own_layer
    for each in inner:
        features = _follow(each, features, uses)
        features.own_layer = features.own_layer or own_layer
    return features


def _require_known(features: _Features) -> None:
    if features.is_image is None:
        raise InputShapeNeeded(
            "the model may flatten its input, and PyTorch orders an image's pixels differently: give input_shape, "
            "the shape of one example here, such as (32, 32, 3)"
        )

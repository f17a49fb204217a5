"""An Engine's hold on a model whose parameters are views of its buffers, and which others can reach too."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from minitrain import nn
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.layer import is_under, tensors_of
from minitrain.nn.lora import is_adapter
from minitrain.nn.parameter import RunningAverage

_HOLDERS: WeakKeyDictionary[nn.Parameter, object] = WeakKeyDictionary()
_ATTACHED = ("data", "grad")


def disown(model: nn.Layer) -> None:
    """Before anything about the model is changed: an earlier Engine will then know to put it back."""
    _HOLDERS.update(dict.fromkeys(model.named_parameters().values()))
    Ownership.latest = None


def release(model: nn.Layer) -> dict[str, Array]:
    """Drop the parameters' arrays, and return the values that the user had put in any `data`, by name."""
    given = {}
    for name, tensor in tensors_of(model).items():
        if tensor.start is None:
            continue
        values = np.asarray(tensor.start)
        if isinstance(tensor, nn.Parameter) and values.shape != tensor.shape:
            raise UsageError(f"{name} is {tensor.shape}, but its data is {values.shape}")
        if values.dtype.kind in "OSUc" or not np.isfinite(values).all():
            raise UsageError(f"the data of {name} holds values that are not finite numbers")
        if not isinstance(tensor, RunningAverage) or (values != tensor.initial).any():
            given[name] = values
    for parameter in model.named_parameters().values():
        for attribute in _ATTACHED:
            vars(parameter).pop(attribute, None)
        parameter.ignore_data()
    return given


class Ownership:
    """Remembers what is attached between passes, to take it back from a later Engine on the same model."""

    latest: object = None  # Of the last one in use, which need not look who holds its parameters.

    def __init__(self, model: nn.Layer, users_model: nn.Layer, given: Collection[str]) -> None:
        """The two are one, unless the Engine works on a copy. `given` names what started from the user's `data`."""
        self._token = object()
        self._model = model
        self._has_new_adapters = False
        self._parameters = list(model.named_parameters().values())
        self._users = tensors_of(users_model)
        self._frozen = {tensor: tensor.frozen for tensor in users_model.named_parameters().values()}
        # This Engine starts these from their initialisers, which is hardly what the user expects.
        self._left_behind = [name for name, t in self._users.items() if t.trained and name not in given]
        for name, tensor in self._users.items():
            tensor.trained |= name in given
            tensor.ignore_data()
        self._arrays = [[vars(parameter).get(key) for key in _ATTACHED] for parameter in self._parameters]
        self._buffers = [(buffer, buffer.data) for buffer in model.named_buffers().values()]
        members: list[Any] = [*model.named_layers().values(), *tensors_of(model).values()]
        self._names = [(member, member.name) for member in members]
        _HOLDERS.update(dict.fromkeys(self._parameters, self._token))
        Ownership.latest = self._token

    def claim(self) -> None:
        """Make sure that the model computes with this Engine's arrays."""
        if self._left_behind:
            raise UsageError(
                f"another Engine or Trainer has trained or loaded this model's {self._left_behind[0]}, and keeps those "
                "values to itself. To go on from them, call load_weights(other.weights()) on the new one. To start "
                "afresh, call model.reset_parameters() before making it"
            )
        self._take_back()

    @contextmanager
    def loading(self, part: str = "") -> Iterator[None]:
        """In place of `claim`, around what gives new values to the model, or to the part with that dotted name."""
        self._take_back()
        yield
        self._left_behind = [name for name in self._left_behind if not is_under(name, part)]
        for name, tensor in self._users.items():
            tensor.trained |= is_under(name, part)

    def require_same_arrays(self) -> None:
        if self._has_new_adapters:
            raise UsageError(
                "LoRA was added to the model after this Engine or Trainer was made, so it can only hand over its "
                "weights. To go on using both, build the model twice"
            )
        replaced = [parameter for parameter in self._frozen if parameter.start is not None]
        for parameter, (data, grad) in zip(self._parameters, self._arrays, strict=True):
            if vars(parameter).get("data") is not data or vars(parameter).get("grad") is not grad:
                replaced.append(parameter)
        if replaced:
            raise UsageError(
                f"the data or grad of {replaced[0].name} was replaced after its Engine or Trainer was made, or a "
                "pass failed half way. Set weights with load_weights; gradients are zeroed by each update"
            )

    def before_update(self) -> None:
        for parameter, frozen in self._frozen.items():
            if parameter.frozen != frozen:
                raise UsageError(
                    f"{parameter.name} was frozen or thawed after its Engine or Trainer was made. Make a new one, "
                    "and hand it the weights with load_weights"
                )
        for tensor in self._users.values():
            tensor.trained |= not tensor.frozen

    def _take_back(self) -> None:
        if Ownership.latest is self._token:
            return
        Ownership.latest = self._token
        if all(_HOLDERS[parameter] is self._token for parameter in self._parameters):
            return
        self._has_new_adapters = any(
            is_adapter(n) and n not in self._users for n in self._model.named_parameters()
        )
        for parameter, arrays in zip(self._parameters, self._arrays, strict=True):
            _HOLDERS[parameter] = self._token
            for key, array in zip(_ATTACHED, arrays, strict=True):
                vars(parameter).pop(key, None)
                if array is not None:
                    setattr(parameter, key, array)
            parameter.ignore_data()
        for buffer, data in self._buffers:
            buffer.data = data
            buffer.ignore_data()
        for member, name in self._names:
            member.name = name

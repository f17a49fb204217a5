"""An Engine's hold on a model whose parameters are views of its buffers, and which others can reach too."""

from typing import Any
from weakref import WeakKeyDictionary

from minitrain import nn
from minitrain.errors import UsageError

_HOLDERS: WeakKeyDictionary[nn.Parameter, object] = WeakKeyDictionary()
_ATTACHED = ("data", "grad")


def disown(model: nn.Layer) -> None:
    """Before anything about the model is changed: an earlier Engine will then know to put it back."""
    _HOLDERS.update(dict.fromkeys(model.named_parameters().values()))
    Ownership.latest = None


def release(model: nn.Layer) -> None:
    """Drop the arrays that `initialize` or an earlier Engine attached."""
    for parameter in model.named_parameters().values():
        for attribute in _ATTACHED:
            vars(parameter).pop(attribute, None)


class Ownership:
    """Remembers what is attached between passes, to take it back from a later Engine on the same model."""

    latest: object = None  # Of the last one in use, which need not look who holds its parameters.

    def __init__(self, model: nn.Layer, users_model: nn.Layer) -> None:
        """The two are one, unless the Engine works on a copy."""
        self._token = object()
        self._parameters = list(model.named_parameters().values())
        self._frozen = {parameter: parameter.frozen for parameter in users_model.named_parameters().values()}
        self._arrays = [[vars(parameter).get(key) for key in _ATTACHED] for parameter in self._parameters]
        self._buffers = [(buffer, buffer.data) for buffer in model.named_buffers().values()]
        members: list[Any] = [
            *model.named_layers().values(),
            *self._parameters,
            *model.named_buffers().values(),
        ]
        self._names = [(member, member.name) for member in members]
        _HOLDERS.update(dict.fromkeys(self._parameters, self._token))
        Ownership.latest = self._token

    def claim(self) -> None:
        """Make sure that the model computes with this Engine's arrays."""
        if Ownership.latest is not self._token:
            self._take_back()

    def require_same_arrays(self) -> None:
        for parameter, (data, grad) in zip(self._parameters, self._arrays, strict=True):
            attached = vars(parameter)
            if attached.get("data") is not data or attached.get("grad") is not grad:
                raise UsageError(
                    f"the data or grad of {parameter.name} was replaced after its Engine or Trainer was made, or a "
                    "pass failed half way. Set weights with load_weights; gradients are zeroed by each update"
                )

    def require_same_frozen(self) -> None:
        for parameter, frozen in self._frozen.items():
            if parameter.frozen != frozen:
                raise UsageError(
                    f"{parameter.name} was frozen or thawed after its Engine or Trainer was made. Make a new one, "
                    "and hand it the weights with load_weights"
                )

    def _take_back(self) -> None:
        Ownership.latest = self._token
        if all(_HOLDERS[parameter] is self._token for parameter in self._parameters):
            return
        for parameter, arrays in zip(self._parameters, self._arrays, strict=True):
            _HOLDERS[parameter] = self._token
            for key, array in zip(_ATTACHED, arrays, strict=True):
                vars(parameter).pop(key, None)
                if array is not None:
                    setattr(parameter, key, array)
        for buffer, data in self._buffers:
            buffer.data = data
        for member, name in self._names:
            member.name = name

"""What a checkpoint knows of its model besides the tensors' shapes: two heads and four have the same weights."""

import inspect
import json
from pathlib import Path
from typing import Any

from minitrain import nn
from minitrain.errors import UsageError
from minitrain.files import to_json
from minitrain.nn.hyperparameters import public_settings

LayerSettings = dict[str, dict[str, Any]]

# The weights mean the same with any value of these.
_ONLY_FOR_TRAINING = ("rate", "dropout", "balance", "unbiased")


def layer_settings(model: nn.Layer) -> LayerSettings:
    """By each layer's name, the attributes that are named like its constructor's arguments.

    Of a user's own layer only the whole numbers count, since the others may well be rates that are meant to change.
    """
    found = {}
    for name, layer in model.named_layers().items():
        # A subclass of one of our layers counts as that layer.
        ours = [kind for kind in type(layer).__mro__ if _is_one_of_our_layers(kind)]
        arguments = {key for kind in ours or [type(layer)] for key in inspect.signature(kind).parameters}
        found[name] = {
            key: value
            for key, value in public_settings(layer).items()
            if key in arguments and key not in _ONLY_FOR_TRAINING and (ours or type(value) is int)
        }
        if ours and len(layer.named_layers()) == 1 and not layer.named_parameters():
            found[name]["class"] = ours[-1].__name__
    settings: LayerSettings = json.loads(to_json({name: known for name, known in found.items() if known}))
    return settings


def _is_one_of_our_layers(kind: type) -> bool:
    return kind.__module__.startswith("minitrain.") and kind not in (nn.Layer, nn.Chain)


def require_same_layers(saved: LayerSettings, model: nn.Layer, path: Path) -> None:
    for name, settings in layer_settings(model).items():
        for key, value in settings.items():
            if saved.get(name, {}).get(key, value) != value:
                raise UsageError(
                    f"{path} is from another model: {f'{name}.{key}'.lstrip('.')} is {saved[name][key]} there, "
                    f"but {value} here"
                )

"""Read a model in Hugging Face's format: its architecture, its shape, and its weights one at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.errors import UsageError
from minitrain.interop.huggingface import gpt2, llama
from minitrain.interop.huggingface.config import Config
from minitrain.interop.huggingface.hub import HUB, WEIGHTS, WEIGHTS_INDEX, local_folder, model_file
from minitrain.interop.safetensors_file import read_tensor, shapes_in
from minitrain.nn.arrays import LazyWeights
from minitrain.runs.folder import CHECKPOINT, CONFIG, read_json

# For each function of `minitrain.models`, the module that translates its shape and its tensors.
FORMATS = {"gpt": gpt2, "llama": llama}
_MODEL_TYPES = {"gpt2": "gpt", "llama": "llama"}
_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Published:
    """`shape` has the arguments of the function `models.ARCHITECTURE`, and the "context" that the model knows."""

    source: str | Path
    architecture: str
    shape: Mapping[str, Any]

    def model(self, dropout: float = 0.0) -> nn.Sequential:
        model: nn.Sequential = FORMATS[self.architecture].model_for(self.shape, dropout)
        return model

    def weights(self) -> LazyWeights:
        """By our names and in our layouts. Each is read when it is asked for."""
        layout = FORMATS[self.architecture]
        places, wanted = self._places(), layout.their_names(self.shape)
        tensors = LazyWeights(places, lambda name: read_tensor(*places[name]))
        # A tied weight is saved under either name, or under both.
        if _HEAD in places and _HEAD not in wanted:
            if places.setdefault(layout.EMBEDDING, places[_HEAD]) != places[_HEAD] and not np.array_equal(
                tensors[_HEAD], tensors[layout.EMBEDDING]
            ):
                raise UsageError(
                    f"{self.source} has a head of its own, but its {CONFIG} ties it to the embedding"
                )
            del places[_HEAD]
        if missing := [name for name in wanted if name not in places]:
            raise UsageError(f"{self.source} lacks {missing[0]}, which its {CONFIG} calls for")
        if unknown := sorted(
            name for name in places.keys() - wanted if not name.endswith(layout.NOT_WEIGHTS)
        ):
            raise UsageError(f"{self.source} has {unknown[0]}, which is no part of the model in its {CONFIG}")
        weights: LazyWeights = layout.to_ours(tensors, self.shape)
        return weights

    def _places(self) -> dict[str, tuple[Path, str]]:
        """Each tensor's file and key, by the name that a whole model that was never compiled gives it."""
        body, places = FORMATS[self.architecture].BODY, {}
        for path in _weight_files(self.source):
            for key in shapes_in(path):
                name = key.replace("_orig_mod.", "")
                places[name if name == _HEAD else body + name.removeprefix(body)] = path, key
        return places


def is_published(source: str | Path) -> bool:
    """Whether it is `hf:NAME` or a folder in Hugging Face's format. `read_published` refuses other models."""
    if str(source).startswith(HUB):
        return True
    folder = Path(source)
    if not (folder / CONFIG).is_file() or (folder / CHECKPOINT).exists():
        return False
    return "model_type" in read_json(folder / CONFIG)


def read_published(source: str | Path) -> Published:
    config = Config(read_json(model_file(source, CONFIG)), source)
    if (model_type := str(config.fields.get("model_type"))) not in _MODEL_TYPES:
        known = " and ".join(map(repr, _MODEL_TYPES))
        raise UsageError(f"{source} is a model of type {model_type!r}; only {known} can be loaded")
    if config.fields.get("quantization_config"):
        raise UsageError(f"{source} has a quantization_config; name the model that it was quantised from")
    architecture = _MODEL_TYPES[model_type]
    return Published(source, architecture, FORMATS[architecture].shape_from(config))


def load_model(source: str | Path, dropout: float = 0.0) -> nn.Sequential:
    """The layers of a GPT-2 or a Llama. Its weights come from `load_weights`, or from a Trainer's `init_from`."""
    return read_published(source).model(dropout)


def load_weights(source: str | Path) -> LazyWeights:
    return read_published(source).weights()


def _weight_files(source: str | Path) -> list[Path]:
    """One file, or the shards that an index lists. Like transformers, we take the one file if both are there."""
    folder = local_folder(source)
    if (folder / WEIGHTS).is_file() or not (folder / WEIGHTS_INDEX).is_file():
        return [model_file(source, WEIGHTS)]
    shards = read_json(folder / WEIGHTS_INDEX).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
        raise UsageError(f"{folder / WEIGHTS_INDEX} is damaged: its weight_map must name files beside it")
    return [model_file(source, name) for name in sorted(set(shards.values()))]

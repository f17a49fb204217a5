"""Write a model as a folder that transformers 4 and 5 load with `from_pretrained`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from minitrain import nn, validation
from minitrain.data.text.tokenizing import Characters
from minitrain.errors import UsageError
from minitrain.files import write_text
from minitrain.interop.huggingface import hub
from minitrain.interop.huggingface.reading import FORMATS, is_published
from minitrain.interop.huggingface.tokenizer import PublishedTokenizer
from minitrain.interop.huggingface.writing_tokenizers import NO_SPECIAL_IDS, portable_files
from minitrain.interop.safetensors_file import write_tensors
from minitrain.nn.arrays import Array
from minitrain.nn.lora import LoRA, merge_lora
from minitrain.runs.folder import CONFIG
from minitrain.runs.layer_settings import layer_settings

# What transformers would read of an earlier model in the same folder, and take for this one's.
_LEFTOVERS = (
    *hub.TOKENIZER_FILES,
    *(hub.WEIGHTS_INDEX, "model-*-of-*.safetensors", "adapter_config.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"),
)


def save_model(
    folder: str | Path,
    model: nn.Layer,
    weights: Mapping[str, Array],
    tokenizer: PublishedTokenizer | Characters | None = None,
    *,
    context: int = 2048,
    overwrite: bool = False,
) -> dict[str, Array]:
    """Write a `models.gpt` or a `models.llama`, with any LoRA merged, and return the tensors as written.

    `context` is the longest text that a Llama should be given. Under mpirun, call this on one rank.
    """
    folder = Path(folder)
    _require_free(folder, overwrite)
    layout, shape = _recognise(model, validation.whole_number("context", context, least=1))
    merged = dict(merge_lora(model, weights))
    expected = {
        name: parameter.shape for name, parameter in layout.model_for(shape).named_parameters().items()
    }
    if {name: np.shape(tensor) for name, tensor in merged.items()} != expected:
        raise UsageError("the weights do not fit the model: their names or shapes differ")
    tensors: dict[str, Array] = layout.to_theirs(merged, shape)

    files = portable_files(tokenizer, shape["context"]) if tokenizer else {}
    ids = {key: files.get(hub.GENERATION_CONFIG, NO_SPECIAL_IDS)[key] for key in NO_SPECIAL_IDS}
    dropout = getattr(model.named_layers().get("dropout"), "rate", 0.0)
    files[CONFIG] = layout.config_for(shape, dropout) | ids | {"dtype": tensors[layout.EMBEDDING].dtype.name}

    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / hub.WEIGHTS, tensors, {})
    for name, content in files.items():
        write_text(folder / name, json.dumps(content, indent=None if name == hub.TOKENIZER else 2) + "\n")
    for path in [path for pattern in _LEFTOVERS for path in folder.glob(pattern) if path.name not in files]:
        path.unlink()
    return tensors


def _recognise(model: nn.Layer, context: int) -> tuple[ModuleType, dict[str, Any]]:
    """The format and the shape from which the same layers are built again. A changed model has none."""
    for layout in FORMATS.values():
        with suppress(KeyError, AttributeError):
            shape = layout.shape_of(model.named_layers(), context)
            if _computation(layout.model_for(shape)) == _computation(model):
                return layout, shape
    raise UsageError(
        "transformers can run only the layers of models.gpt and models.llama, unchanged except for LoRA; "
        "for another model, use minitrain.pytorch.to_state_dict"
    )


def _computation(model: nn.Layer) -> list[tuple[str, type, object]]:
    """Each layer's name, class and settings, in order. A LoRA counts as the Linear that it is merged into."""
    layers, settings = model.named_layers(), layer_settings(model)
    adapted = {name for name, layer in layers.items() if isinstance(layer, LoRA)}
    paths = {
        name: f"{name}.base" if name in adapted else name
        for name in layers
        if name.rpartition(".")[0] not in adapted
    }
    return [(name, type(layers[path]), settings.get(path)) for name, path in paths.items()]


def _require_free(folder: Path, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file; name a folder, or a file that ends in .safetensors")
    if (folder / CONFIG).exists() and not is_published(folder):
        raise UsageError(
            f"{folder} has a {CONFIG} that is no model's, and would lose it; name another folder"
        )
    if any(folder.iterdir()) and not overwrite:
        raise UsageError(f"{folder} is not empty; give --overwrite to replace the model in it")

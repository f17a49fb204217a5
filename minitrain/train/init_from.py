"""Starting weights from elsewhere: what `--init-from` names, and what a run keeps of it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.comm.shared_errors import on_each_rank
from minitrain.errors import UsageError
from minitrain.interop.huggingface.reading import is_published, read_published
from minitrain.interop.huggingface.tokenizer import tokenizer_files
from minitrain.interop.pytorch.layouts import InputShapeNeeded, Layouts, layouts_of
from minitrain.interop.pytorch.weights_file import exported_weights
from minitrain.interop.safetensors_file import SUFFIX, metadata_of
from minitrain.nn.arrays import Array
from minitrain.nn.layer import tensors_of
from minitrain.nn.lora import is_adapter
from minitrain.runs.folder import TOKENIZER_FOLDER, checkpoint_path
from minitrain.runs.layer_settings import layer_settings, require_same_layers
from minitrain.runs.stored_weights import CheckpointWeights
from minitrain.train.callbacks import Training


def start_from(source: str, trainer: Training) -> None:
    """Every rank reads the source itself, one tensor at a time. It must have all tensors but LoRA's."""
    engine = trainer.engine

    def opened() -> Mapping[str, Array]:
        weights = open_weights(source, engine.model, lambda: layouts_in(trainer))
        for name in tensors_of(engine.model):
            if name not in weights and not is_adapter(name):
                raise UsageError(f"{source} is from another model: it has no {name}")
        return weights

    with engine.bookkeeping.without_deadline():
        engine.load_weights(on_each_rank(engine.bookkeeping, opened))


def open_weights(
    source: str | Path, model: nn.Layer, layouts: Callable[[], Layouts] | None = None
) -> Mapping[str, Array]:
    """The tensors of a run folder, a checkpoint, an export or a published model, as `model` holds them."""
    if is_published(source):
        return _published_weights(source, model)
    if Path(source).suffix.lower() == SUFFIX:
        recorded = json.loads(metadata_of(Path(source)).get("layer_settings", "{}"))
        require_same_layers(recorded, model, Path(source))
        return exported_weights(Path(source), layouts or (lambda: layouts_of(model)))
    return CheckpointWeights(checkpoint_path(source), model=model)


def layouts_in(trainer: Training) -> Layouts:
    """How PyTorch lays out the model's tensors. An example is loaded only if its shape matters."""
    try:
        return layouts_of(trainer.model)
    except InputShapeNeeded:
        if not trainer.train_examples.count:
            raise
    x, _ = trainer.train_examples.load(np.arange(1), trainer.settings)
    return layouts_of(trainer.model, x.shape[1:])


def with_own_tokenizer(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """A run's config.json and the files of its copy of the tokenizer. The source may be replaced later."""
    match config.get("tokenizer"):
        case {"published": str(source)} if files := tokenizer_files(source):
            copies = {f"{TOKENIZER_FOLDER}/{name}": text for name, text in files.items()}
            return config | {"tokenizer": {"published": TOKENIZER_FOLDER}}, copies
    return config, {}


def _published_weights(source: str | Path, model: nn.Layer) -> Mapping[str, Array]:
    """As many positions as `model` has. No tensor's shape shows its heads or its rotary angles, so compare those."""
    published = read_published(source)
    require_same_layers(layer_settings(published.model()), model, Path(source))
    if positions := model.named_parameters().get("positions.weight"):
        published = replace(published, shape={**published.shape, "context": positions.shape[0]})
    return published.weights()

"""A checkpoint's weights as a safetensors file that a PyTorch module of the same names can load."""

import json
from collections.abc import Sequence
from pathlib import Path

from minitrain import __version__
from minitrain.errors import UsageError
from minitrain.interop.pytorch.layouts import Layouts, layouts_of
from minitrain.interop.pytorch.weights_file import layouts_by_name
from minitrain.interop.safetensors_file import SUFFIX, write_tensors
from minitrain.nn.arrays import Array
from minitrain.recipes.blueprint import TEXT_RECIPES, Blueprint
from minitrain.recipes.catalogue import is_recipe_run, model_of_run
from minitrain.runs.folder import CHECKPOINT, read_config
from minitrain.runs.stored_weights import CheckpointWeights


def export_file(
    folder: Path, target: Path, *, ema: bool = False, overwrite: bool = False
) -> tuple[dict[str, Array], Sequence[str]]:
    """Write the file, and return its tensors and what was assumed."""
    config = read_config(folder)
    if target.suffix.lower() != SUFFIX or target.is_dir():
        raise UsageError(
            f"--to must be a file that ends in {SUFFIX}, not {target}. A folder for transformers comes from a run "
            "of --recipe gpt or llama or, in a program, from minitrain.huggingface.save_model"
        )
    if target.exists() and not overwrite:
        raise UsageError(f"{target} exists; give --overwrite to replace it")
    stored = CheckpointWeights(folder / CHECKPOINT, ema=ema)
    weights = dict(stored)
    metadata = {"minitrain": __version__, "step": str(stored.step), "weights": "ema" if ema else "weights"}
    metadata["layer_settings"] = json.dumps(stored.layer_settings)
    if "class_names" in config:
        metadata["class_names"] = json.dumps(config["class_names"])
    if is_recipe_run(config):
        metadata["recipe"] = config["recipe"]
        metadata |= Blueprint.from_config(config).metadata() if config["recipe"] in TEXT_RECIPES else {}
        layouts = layouts_of(model_of_run(config), config.get("image_shape"))
    elif config.get("torch_layouts"):
        layouts = Layouts.from_json(config["torch_layouts"])
    else:
        layouts = layouts_by_name({name: tensor.ndim for name, tensor in weights.items()})
    metadata["layouts"] = json.dumps(layouts.as_json())  # So that they can be undone.
    tensors = layouts.to_torch(weights)
    target.parent.mkdir(parents=True, exist_ok=True)
    write_tensors(target, tensors, metadata)
    return tensors, layouts.notes

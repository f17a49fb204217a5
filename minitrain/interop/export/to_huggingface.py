"""A gpt run as a folder in Hugging Face's format."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from minitrain.errors import UsageError
from minitrain.interop.huggingface.model_folder import character_tokenizer, write_gpt2_folder
from minitrain.interop.huggingface.tokenizer import gpt2_tokenizer
from minitrain.nn.arrays import Array
from minitrain.recipes.blueprint import Blueprint
from minitrain.runs.folder import CHECKPOINT, read_config, read_json
from minitrain.runs.stored_weights import CheckpointWeights


def asks_for_gpt2(folder: Path, target: Path) -> bool:
    """A gpt run, and a target that is a folder or has no file's ending: "gpt2-v1.5" has none."""
    return read_config(folder).get("recipe") == "gpt" and (
        target.is_dir() or not target.suffix[1:2].isalpha()
    )


def export_gpt2(
    folder: Path, target: Path, *, ema: bool = False, overwrite: bool = False
) -> tuple[dict[str, Array], list[str]]:
    """Write the folder, and return its tensors and what its user should know."""
    config = read_config(folder)
    blueprint = Blueprint.from_config(config)
    weights = dict(CheckpointWeights(folder / CHECKPOINT, ema=ema))
    if {name: tensor.shape for name, tensor in weights.items()} != {
        name: parameter.shape for name, parameter in blueprint.model().named_parameters().items()
    }:
        raise UsageError(f"the checkpoint in {folder} is not of the model that its config.json describes")
    try:
        tokenizer, notes = _tokenizer_json(blueprint), []
    except UsageError as error:  # The weights are worth having without it.
        tokenizer, notes = None, [f"the folder has no tokenizer: {error}"]
    shape = asdict(blueprint) | {"context": blueprint.positions}
    options = {"dropout": config.get("dropout", 0.0), "overwrite": overwrite}
    return write_gpt2_folder(target, weights, shape, tokenizer, **options), notes


def _tokenizer_json(blueprint: Blueprint) -> dict[str, Any]:
    if blueprint.tokenizer is None:
        raise UsageError("the run was trained on token files")
    if "characters" in blueprint.tokenizer:
        return character_tokenizer(blueprint.tokenizer["characters"])
    return read_json(gpt2_tokenizer(blueprint.tokenizer["published"]).path)

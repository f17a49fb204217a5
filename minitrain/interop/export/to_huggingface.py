"""A language model's run as a folder in Hugging Face's format."""

from pathlib import Path

from minitrain.errors import UsageError
from minitrain.interop.huggingface.reading import FORMATS
from minitrain.interop.huggingface.tokenizer import Tokenizer, load_tokenizer
from minitrain.interop.huggingface.writing import character_tokenizer, write_folder
from minitrain.nn.arrays import Array
from minitrain.recipes.blueprint import Blueprint
from minitrain.runs.folder import CHECKPOINT, read_config
from minitrain.runs.stored_weights import CheckpointWeights


def asks_for_a_folder(run: Path, target: Path) -> bool:
    """A language model's run, and a target that is a folder or has no file's ending: "gpt2-v1.5" has none."""
    return read_config(run).get("recipe") in FORMATS and (target.is_dir() or not target.suffix[1:2].isalpha())


def export_folder(
    run: Path, target: Path, *, ema: bool = False, overwrite: bool = False
) -> tuple[dict[str, Array], list[str]]:
    """Write the folder, and return its tensors and what its user should know."""
    config = read_config(run)
    blueprint = Blueprint.from_config(config)
    weights = dict(CheckpointWeights(run / CHECKPOINT, ema=ema))
    if {name: tensor.shape for name, tensor in weights.items()} != {
        name: parameter.shape for name, parameter in blueprint.model().named_parameters().items()
    }:
        raise UsageError(f"the checkpoint in {run} is not of the model that its config.json describes")
    try:
        tokenizer, notes = _tokenizer(blueprint), []
    except UsageError as error:  # The weights are worth having without it.
        tokenizer, notes = None, [f"the folder has no tokenizer: {error}"]
    shape = vars(blueprint) | {"context": blueprint.positions}
    options = {"dropout": config.get("dropout", 0.0), "overwrite": overwrite}
    return write_folder(target, config["recipe"], shape, weights, tokenizer, **options), notes


def _tokenizer(blueprint: Blueprint) -> Tokenizer:
    if blueprint.tokenizer is None:
        raise UsageError("the run was trained on token files")
    if "characters" in blueprint.tokenizer:
        return character_tokenizer(blueprint.tokenizer["characters"])
    return load_tokenizer(blueprint.tokenizer["published"])

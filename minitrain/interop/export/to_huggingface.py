"""A language model's run as a folder in Hugging Face's format."""

from pathlib import Path

from minitrain.errors import UsageError
from minitrain.interop.huggingface.writing import save_model
from minitrain.nn.arrays import Array
from minitrain.recipes.blueprint import TEXT_RECIPES, Blueprint
from minitrain.runs.folder import CHECKPOINT, read_config
from minitrain.runs.stored_weights import CheckpointWeights


def asks_for_a_folder(run: Path, target: Path) -> bool:
    """A language model's run, and a target that is a folder or has no file's ending: "gpt2-v1.5" has none."""
    is_text = read_config(run).get("recipe") in TEXT_RECIPES
    return is_text and (target.is_dir() or not target.suffix[1:2].isalpha())


def export_folder(
    run: Path, target: Path, *, ema: bool = False, overwrite: bool = False
) -> tuple[dict[str, Array], list[str]]:
    """Write the folder, and return its tensors and what its user should know."""
    config = read_config(run)
    blueprint = Blueprint.from_config(config)
    if blueprint.experts:
        raise UsageError(
            "transformers' Llama has no --experts; export this run to a file that ends in .safetensors"
        )
    model = blueprint.model(config.get("dropout", 0.0))
    weights = CheckpointWeights(run / CHECKPOINT, ema=ema, model=model)
    try:
        tokenizer, lack = blueprint.open_tokenizer(), "the run was trained on token files"
    except UsageError as error:  # The weights are worth having without it.
        tokenizer, lack = None, str(error)
    tensors = save_model(target, model, weights, tokenizer, context=blueprint.positions, overwrite=overwrite)
    return tensors, [] if tokenizer else [f"the folder has no tokenizer: {lack}"]

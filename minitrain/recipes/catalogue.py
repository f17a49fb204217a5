"""The recipes by name, and their settings."""

from typing import Any

from minitrain import nn
from minitrain.errors import UsageError
from minitrain.recipes.blueprint import TEXT_RECIPES
from minitrain.recipes.images import IMAGE_RECIPES, ImageRecipe
from minitrain.recipes.text import LLAMA_SHAPE, TextRecipe
from minitrain.train import unused_settings
from minitrain.train.settings import Settings
from minitrain.validation import flag

# Each has default settings. It makes a `task` from settings, and a `task_of_run` from a config.json, without data.
Recipe = ImageRecipe | TextRecipe
RECIPES: dict[str, Recipe] = {**IMAGE_RECIPES, **{name: TextRecipe(name) for name in TEXT_RECIPES}}

TEXT_SHAPE = ("layers", "heads", "width", "context", *LLAMA_SHAPE)
_OF_ONE_MODEL = ("hidden", "arch", *TEXT_SHAPE)


def recipe_named(name: str | None) -> Recipe:
    if name not in RECIPES:
        raise UsageError(f"--recipe must be one of {', '.join(RECIPES)}, not {name!r}")
    return RECIPES[name]


def recipe_settings(recipe: str = "mlp", **given: Any) -> Settings:
    """The recipe's defaults, overridden by what is given. Another model's or optimiser's setting is refused."""
    declared = recipe_named(recipe)
    for name in _OF_ONE_MODEL:
        if given.get(name) is not None and name not in declared.defaults:
            raise UsageError(f"{flag(name)} does not apply to the {recipe} recipe")
    values = declared.defaults | with_one_length(given)
    if given.get("init_from"):  # The starting model has the shape, so only a given one can contradict it.
        values |= {name: given.get(name) for name in TEXT_SHAPE}
    if "min_lr" not in given and values.get("min_lr", 0) > values["lr"] >= 0:
        values["min_lr"] *= values["lr"] / declared.defaults["lr"]
    if declared.lr_batch_size and "lr" not in given:
        values["lr"] *= max(values["batch_size"], 0) / declared.lr_batch_size
    if values["optimizer"] == "nesterov":
        values.setdefault("momentum", 0.9)
    settings = Settings(recipe=recipe, **values)
    unused_settings.refuse(settings, unused_settings.of_settings(settings), given)
    return settings


def with_one_length(given: dict[str, Any]) -> dict[str, Any]:
    """A length in epochs takes the place of one in steps that a recipe or an earlier job has set."""
    if "epochs" in given and given.get("train_steps") is not None:
        raise UsageError("give --epochs or --train-steps, not both")
    return given | {"train_steps": None} if "epochs" in given else given


def is_recipe_run(config: dict[str, Any]) -> bool:
    """Whether a run's config.json is enough to rebuild its model."""
    return config.get("recipe") in RECIPES and RECIPES[config["recipe"]].rebuilds(config)


def model_of_run(config: dict[str, Any]) -> nn.Layer:
    return recipe_named(config.get("recipe")).task_of_run(config).model

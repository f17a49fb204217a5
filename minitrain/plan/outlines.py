"""A recipe's model without its data. A declared parameter holds no memory, so any size can be built and counted."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from minitrain import data, nn
from minitrain.data.text.loading import load_text
from minitrain.nn.arrays import Array
from minitrain.parallel.layout import padded_size
from minitrain.plan.miniature import Miniature
from minitrain.recipes.blueprint import Blueprint
from minitrain.recipes.images import IMAGE_RECIPES
from minitrain.train.settings import Settings

# The image shape and the number of classes, so that planning for a named set needs no download.
_NAMED_DATA = {
    **dict.fromkeys(("mnist", "mnist-sample", "fashion-mnist", "fake"), ((28, 28, 1), 10)),
    "cifar10": ((32, 32, 3), 10),
    "cifar100": ((32, 32, 3), 100),
}


@dataclass(frozen=True)
class Outline:
    model: nn.Layer
    runnable: Callable[[Miniature], tuple[nn.Layer, Array]]  # A model like it that can be run, and one input.
    image: Array | None = None  # An input, if there are convolutions, whose work depends on its size.
    tokens: int = 1  # In an example.
    short: nn.Layer | None = (
        None  # If the blocks are all alike, the model with only the first, as `runnable` is.
    )


def outline_of(settings: Settings, vocabulary: int | None = None) -> Outline:
    return _of_gpt(settings, vocabulary) if settings.recipe == "gpt" else _of_image_recipe(settings)


def _of_image_recipe(settings: Settings) -> Outline:
    shape: tuple[int, ...]
    if (source := settings.data or "mnist") in _NAMED_DATA:
        shape, classes = _NAMED_DATA[source]
        if size := settings.image_size:
            shape = size, size, shape[2]
    else:
        loaded = data.load(source, image_size=settings.image_size)
        shape, classes = loaded.train.images.shape[1:], len(loaded.class_names)
    build, dtype = IMAGE_RECIPES[settings.recipe or "mlp"].model, settings.storage_dtype
    if (hidden := settings.hidden) is None:  # A convolutional recipe has one size, and that is small.
        image = np.zeros((1, *shape), dtype)
        return Outline(
            build(shape, classes, settings), lambda _: (build(shape, classes, settings), image), image
        )

    def runnable(small: Miniature) -> tuple[nn.Layer, Array]:
        pixels, widths = small.length(math.prod(shape)), tuple(map(small.divisible_length, hidden))
        model = build((pixels,), small.length(classes), replace(settings, hidden=widths))
        return model, np.zeros((1, pixels), dtype)

    return Outline(build(shape, classes, settings), runnable)


def _of_gpt(settings: Settings, vocabulary: int | None) -> Outline:
    assert settings.layers and settings.heads and settings.width and settings.context
    context = settings.context
    source = settings.data or "opticks"
    vocabulary = vocabulary or load_text(source, None, context, token_type=settings.token_type).vocabulary
    true = Blueprint(vocabulary, 1, settings.heads, settings.width, context, context, None)

    def runnable(small: Miniature) -> tuple[nn.Layer, Array]:
        heads, length = small.divisible_length(true.heads), small.length(context)
        rows = small.divisible_length(padded_size(true.vocabulary, small.slices))
        width = heads * small.length(true.width // true.heads)
        model = replace(true, vocabulary=rows, heads=heads, width=width, positions=length).model(
            settings.dropout
        )
        return model, np.zeros((1, length), np.int64)

    whole = replace(true, layers=settings.layers).model(settings.dropout)
    return Outline(whole, runnable, tokens=context, short=true.model(settings.dropout))

"""A recipe's model without its data. A declared parameter holds no memory, so any size can be built and counted."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from minitrain import data, nn
from minitrain.nn.arrays import Array
from minitrain.nn.tiled_attention import LONGEST_PLAIN
from minitrain.parallel.layout import padded_size
from minitrain.plan.miniature import Miniature
from minitrain.plan.shape import ModelShape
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
    shape: ModelShape | None = None  # Of a language model.
    short: nn.Layer | None = None  # A language model with only its first block, as `runnable` is.

    @property
    def tokens(self) -> int:
        """In an example."""
        return self.shape.context if self.shape else 1


def image_outline(settings: Settings) -> Outline:
    shape: tuple[int, ...]
    if (source := settings.data or "mnist") in _NAMED_DATA:
        shape, classes = _NAMED_DATA[source]
        if size := settings.image_size:
            shape = size, size, shape[2]
    else:
        loaded = data.load(source, image_size=settings.image_size)
        shape, classes = loaded.train.images.shape[1:], len(loaded.class_names)
    dtype = settings.storage_dtype

    def build(shape: tuple[int, ...], classes: int, settings: Settings) -> nn.Layer:
        return _adapted(IMAGE_RECIPES[settings.recipe or "mlp"].model(shape, classes, settings), settings)

    if (hidden := settings.hidden) is None:  # A convolutional recipe has one size, and that is small.
        image = np.zeros((1, *shape), dtype)
        return Outline(
            build(shape, classes, settings), lambda _: (build(shape, classes, settings), image), image
        )

    def runnable(small: Miniature) -> tuple[nn.Layer, Array]:
        small.keep(settings.lora_rank or 1)
        pixels, widths = small.length(math.prod(shape)), tuple(map(small.divisible_length, hidden))
        model = build((pixels,), small.length(classes), replace(settings, hidden=widths))
        return model, np.zeros((1, pixels), dtype)

    return Outline(build(shape, classes, settings), runnable)


def text_outline(shape: ModelShape, settings: Settings) -> Outline:
    def runnable(small: Miniature) -> tuple[nn.Layer, Array]:
        # The queries, keys and values of one key-value head lie side by side, and a sum has no prime of its own.
        queries = shape.heads // shape.kv_heads
        small.keep(queries, queries + 2, shape.experts, shape.active_experts, settings.lora_rank or 1)
        is_tiled = shape.context > LONGEST_PLAIN or settings.block_count > 1
        length = small.length(shape.context, above=LONGEST_PLAIN * is_tiled)
        kv_heads = small.divisible_length(shape.kv_heads)
        head_dim = 2 * small.length(shape.head_dim // 2) if shape.is_llama else small.length(shape.head_dim)
        miniature = replace(
            shape,
            layers=1,
            width=small.length(shape.width) if shape.is_llama else kv_heads * head_dim,
            heads=queries * kv_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            ffn_width=small.divisible_length(shape.ffn_width),
            vocabulary=small.divisible_length(padded_size(shape.vocabulary, small.slices)),
            context=length,
            positions=length,
        )
        return _text_model(miniature, settings), np.zeros((1, length), np.int64)

    short = _text_model(replace(shape, layers=1), settings)
    return Outline(_text_model(shape, settings), runnable, shape=shape, short=short)


def _text_model(shape: ModelShape, settings: Settings) -> nn.Layer:
    sizes = shape.vocabulary, shape.layers, shape.heads, shape.width, shape.positions or shape.context
    blueprint = Blueprint(
        *sizes,
        context=shape.context,
        tokenizer=None,
        recipe="llama" if shape.is_llama else "gpt",
        kv_heads=shape.kv_heads,
        ffn_width=shape.ffn_width,
        head_dim=shape.head_dim,
        tied=shape.tied,
        experts=shape.experts or None,
        active_experts=shape.active_experts,
    )
    return _adapted(blueprint.model(settings.dropout), settings)


def _adapted(model: nn.Layer, settings: Settings) -> nn.Layer:
    return nn.add_lora(model, settings.lora_rank) if settings.lora_rank else model

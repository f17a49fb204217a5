"""Bring stored images of any type, scale and axis order to (n, H, W, C) from 0 to 255."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitrain.data.images.limits import require_memory
from minitrain.data.images.readers.raw import Raw
from minitrain.errors import UsageError

_MAX_CHANNELS = 4
# How far from a whole number a pixel may be. k/255 written with three decimals is off by 255 × 0.0005.
_SLACK = {255: 0.13, 1: 0.001}
_BYTES, _UNIT, STANDARDISED = "pixels from 0 to 255", "pixels from 0 to 1", "pixels already standardised"


def standard_images(splits: list[Raw], size: int | None, notes: list[str]) -> list[NDArray[Any]]:
    """The images of each split, all of one shape and type. What was detected is added to `notes`."""
    for raw in splits:
        if raw.images.dtype.kind not in "buif" or raw.images.ndim < 2 or not raw.images.size:
            raise UsageError(
                f"{raw.origin}: holds no examples of images, but {raw.images.dtype} {raw.images.shape}"
            )
    scale = _scale(splits)
    factor = 1 if scale == _BYTES else 255  # A model's input is divided by 255 again.
    notes += {_UNIT: ["pixels scaled from 0-1"], STANDARDISED: [STANDARDISED]}.get(scale, [])
    images = [raw.images if raw.shaped else _channels_last(raw, splits[0], notes) for raw in splits]
    whole = scale != STANDARDISED and all(_is_whole(array, factor) for array in images)
    if not whole:
        notes.append("pixels kept as floats")
    images = [_convert(array, factor, whole, raw.origin) for raw, array in zip(splits, images, strict=True)]
    if size:
        require_memory(sum(array[:, 0, 0].nbytes for array in images) * size**2, splits[0].origin)
        images = [np.stack([resized(image, size) for image in array]) for array in images]
    for raw, array in zip(splits, images, strict=True):
        if array.shape[1:] != images[0].shape[1:]:
            hint = "; --image-size N resizes both" if array.shape[3] == images[0].shape[3] else ""
            raise UsageError(
                f"{raw.origin}: its images are {shape_text(array)}, "
                f"but those of {splits[0].origin} are {shape_text(images[0])}{hint}"
            )
    return images


def resized(image: NDArray[Any], size: int) -> NDArray[Any]:
    """(H, W, C) to (size, size, C), as torchvision's Resize((size, size)) does it."""
    from PIL import Image

    if image.shape[:2] == (size, size):
        return image
    planes = image.transpose(2, 0, 1).astype(np.uint8 if image.dtype == np.uint8 else np.float32, order="C")
    scaled = [Image.fromarray(plane).resize((size, size), Image.Resampling.BILINEAR) for plane in planes]
    return np.dstack([np.asarray(plane) for plane in scaled]).astype(image.dtype)


def shape_text(images: NDArray[Any]) -> str:
    return "x".join(map(str, images.shape[1:]))


def is_flat_image(length: int) -> bool:
    """Whether so many values make a square image, grey or in colour."""
    return length > 0 and length in (math.isqrt(length) ** 2, 3 * math.isqrt(length // 3) ** 2)


def _blocks(images: NDArray[Any], factor: int) -> Iterator[NDArray[np.float32]]:
    """A few examples at a time, scaled, so that temporary arrays stay small."""
    count = min(len(images), 1 + images.size // 2**17)
    return (block.astype(np.float32) * factor for block in np.array_split(images, count))


def _scale(splits: list[Raw]) -> str:
    scales = {}
    for raw in splits:
        low, high = float(raw.images.min()), float(raw.images.max())
        if not math.isfinite(low + high):
            example = next(i for i, image in enumerate(raw.images) if not np.isfinite(image).all())
            raise UsageError(f"{raw.origin}: example {example + 1} has a pixel that is NaN or infinite")
        # Whole numbers with one below 0 are more likely bytes with a mark for a missing value.
        if low < -1e-6 and max(-low, high) <= (1 if _is_whole(raw.images, 1) else 32):
            scales[STANDARDISED] = raw.origin
        elif low < -1e-6 or high > 255.001:
            raise UsageError(
                f"{raw.origin}: its pixels run from {low:g} to {high:g}; "
                "save them from 0 to 255, from 0 to 1, from -1 to 1 or standardised"
            )
        elif high > 0:
            scales[_UNIT if high <= 1.00001 and not raw.scaled else _BYTES] = raw.origin
    if len(scales) > 1:
        raise UsageError(", but ".join(f"{origin} has {scale}" for scale, origin in scales.items()))
    return next(iter(scales), _BYTES)


def _is_whole(images: NDArray[Any], factor: int) -> bool:
    if images.dtype.kind != "f":
        return True
    return all(np.abs(block - np.rint(block)).max() <= _SLACK[factor] for block in _blocks(images, factor))


def _convert(images: NDArray[Any], factor: int, whole: bool, origin: str) -> NDArray[Any]:
    if whole and factor == 1 and images.dtype == np.uint8:
        return np.ascontiguousarray(images)
    require_memory(images.size * (1 if whole else 4), origin)
    return np.concatenate([np.rint(b).astype(np.uint8) if whole else b for b in _blocks(images, factor)])


def _channels_last(raw: Raw, main: Raw, notes: list[str]) -> NDArray[Any]:
    images = raw.images
    n, *shape = images.shape
    if len(shape) <= 2 and max(shape) == math.prod(shape):
        return _unflatten(raw, main if main.images[0].shape == images[0].shape else raw, notes)
    if len(shape) == 2:
        return images[..., None]
    if len(shape) == 3:
        first, last = shape[0] <= _MAX_CHANNELS, shape[2] <= _MAX_CHANNELS
        if first and last:  # Tiny images: take the reading that makes them square.
            first, last = shape[1] == shape[2], shape[0] == shape[1]
        if last and not first:
            return images
        if first and not last:
            notes.append("channels first")
            return images.transpose(0, 2, 3, 1)
    raise UsageError(
        f"{raw.origin}: cannot tell height, width and channels in the shape {(n, *shape)}; "
        f"save it as (examples, height, width, channels) with at most {_MAX_CHANNELS} channels"
    )


def _unflatten(raw: Raw, reference: Raw, notes: list[str]) -> NDArray[Any]:
    """Rows to squares. The order of colour values is judged on `reference`, so that all splits agree."""
    length = raw.images[0].size
    if not is_flat_image(length):
        raise UsageError(
            f"{raw.origin}: {length} values per example do not make a square image, grey or in colour"
        )
    side = math.isqrt(length)
    if side * side == length:
        return raw.images.reshape(-1, side, side, 1)
    side = math.isqrt(length // 3)
    # Neighbouring pixels of a real picture are alike, and the wrong reading tears neighbours apart.
    sample = reference.images[:256].astype(np.float32)
    as_planes = _roughness(sample.reshape(-1, side, side))
    as_triples = _roughness(sample.reshape(-1, side, side, 3))
    if as_planes < 0.8 * as_triples:
        notes.append("flat colour rows, channels first")
        return raw.images.reshape(-1, 3, side, side).transpose(0, 2, 3, 1)
    if as_triples < 0.8 * as_planes:
        notes.append("flat colour rows, channels last")
        return raw.images.reshape(-1, side, side, 3)
    raise UsageError(
        f"{raw.origin}: cannot tell whether its rows of {length} values have the channels first or last; "
        f"save the images as an array of shape (examples, {side}, {side}, 3)"
    )


def _roughness(images: NDArray[Any]) -> float:
    return float(sum(np.abs(np.diff(images, axis=axis)).sum() for axis in (1, 2)))

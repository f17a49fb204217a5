"""Image files, alone or in one folder per class."""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitrain.data.folders import files_under
from minitrain.data.images.limits import require_memory
from minitrain.data.images.pixels import resized
from minitrain.data.images.readers.formats import CONVERT, refuse_placeholder
from minitrain.data.images.readers.raw import ROLES, Raw
from minitrain.errors import UsageError

_DECODERS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_DEEP_COLOUR = "(RGB|A);16[BLN]|'RGB', 65535"  # Pillow keeps only the high bytes of such files.
_MIXED = "grey and colour files mixed"
_HIGH_BYTES = "16-bit colour cut to 8 bits"

Picture = tuple[NDArray[Any], str]  # Pixels (H, W, 1 or 3), and any note on what was done to them.


def is_picture(name: str) -> bool:
    from PIL import Image

    return Image.registered_extensions().get(os.path.splitext(name)[1].lower()) in _DECODERS


def list_split(folder: Path) -> tuple[list[str], list[str] | None]:
    """A folder's pictures and the class of each: its subfolder. Without subfolders there are no classes."""
    paths = [path for path in files_under(folder) if is_picture(path)]
    start = len(os.path.join(folder, ""))
    pairs = [(path, path[start:].partition(os.sep)[0]) for path in paths if os.sep in path[start:]]
    names = {name for _, name in pairs}
    if len(pairs) <= len(paths) / 2 or (len(names) == 1 and ROLES.get(names.pop().lower()) == "images"):
        return paths, None
    if all(name.isdecimal() for _, name in pairs):
        pairs.sort(key=lambda pair: int(pair[1]))  # Class 10 comes after class 9.
    return [path for path, _ in pairs], [name for _, name in pairs]


def read_pictures(folder: Path, paths: list[str], size: int | None) -> Raw:
    raw = gather(str(folder), paths, lambda index: _decode(paths[index]), size)
    raw.names = [path.removeprefix(os.path.join(folder, "")) for path in paths]
    return raw


def gather(origin: str, names: list[str], picture: Callable[[int], Picture], size: int | None) -> Raw:
    """One array of all pictures, with as many channels and bits as any of them has."""
    from tqdm import tqdm

    pictures: list[NDArray[Any]] = []
    notes = set()
    for index, name in enumerate(tqdm(names, "Reading images", unit="", delay=2, leave=False)):
        pixels, note = picture(index)
        pictures.append(resized(pixels, size) if size else pixels)
        notes.add(note)
        first, last = pictures[0], pictures[-1]
        if last.shape[:2] != first.shape[:2]:
            raise UsageError(
                f"{name}: is {last.shape[0]}x{last.shape[1]} pixels but {names[0]} is "
                f"{first.shape[0]}x{first.shape[1]}; --image-size N resizes all images to N x N"
            )
        if index == 0 or (last.nbytes > first.nbytes and _MIXED not in notes):
            require_memory(len(names) * last.nbytes, origin)
        if last.shape != first.shape:
            notes.add(_MIXED)
    shape = max(pixels.shape for pixels in pictures)
    images = np.stack([np.broadcast_to(pixels, shape) for pixels in pictures])
    deep = np.array([pixels.dtype == np.uint16 for pixels in pictures])
    return Raw(origin, images, shaped=True, deep=deep, notes=sorted(notes - {""}))


def match_channels(splits: list[Raw]) -> None:
    """Where grey and colour files are mixed, all become colour, unless no pixel has any."""
    splits = [raw for raw in splits if raw.deep is not None]
    if len({raw.images.shape[3] for raw in splits}) < 2 and not any(_MIXED in raw.notes for raw in splits):
        return
    grey = all((image == image[..., :1]).all() for raw in splits for image in raw.images)
    for raw in splits:
        raw.notes.append(_MIXED)
        raw.images = raw.images[..., :1] if grey else np.broadcast_to(raw.images, (*raw.images.shape[:3], 3))


def match_depth(splits: list[Raw], bits: int | None) -> int | None:
    """Scale 16-bit files to 0-255 by the `bits` in use, since cameras and scanners often fill only 10 or 12."""
    splits = [raw for raw in splits if raw.deep is not None and raw.deep.any()]
    if not splits:
        return None
    brightest = max(int(raw.images[raw.deep].max()) for raw in splits)
    bits = bits or next(bits for bits in (8, 10, 12, 14, 16) if brightest < 2**bits)
    for raw in splits:
        if brightest >= 2**bits:
            raise UsageError(f"{raw.origin}: a pixel of {brightest:,} does not fit the model's {bits} bits")
        if bits < 16 and _HIGH_BYTES in raw.notes:
            raise UsageError(f"{raw.origin}: holds {bits}-bit colour in 16-bit files, {CONVERT}")
        require_memory(raw.images.nbytes * 2, raw.origin)
        values = raw.images.astype(np.float32)
        values[raw.deep] *= 255 / (2**bits - 1)
        raw.images = np.rint(values).astype(np.uint8) if bits == 16 else values
        raw.scaled = bits > 8
        raw.notes.append(f"{bits}-bit pixels scaled to 0-255")
    return bits


def _decode(path: str) -> Picture:
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path, formats=_DECODERS) as image:
                deep = re.search(_DEEP_COLOUR, str(image.tile))
                pixels, note = picture_pixels(
                    ImageOps.exif_transpose(image) if "exif" in image.info else image
                )
                return (pixels * np.uint16(257), _HIGH_BYTES) if deep else (pixels, note)
    except Exception as error:  # Each of the decoders fails in ways of its own.
        with open(path, "rb") as file:
            refuse_placeholder(file.read(1024), path)
        raise UsageError(f"{path}: damaged, cut short, too large or not an image ({error})") from error


def picture_pixels(image: Any) -> Picture:
    if image.mode in ("L", "RGB"):
        return np.atleast_3d(image), ""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255.
        values = np.atleast_3d(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("only 8-bit and 16-bit pixels are read")
        return values.astype(np.uint16), ""
    rgba = np.asarray(image.convert("RGBA"))
    colour, alpha = rgba[..., :3], rgba[..., 3:]
    # As a drawing program's canvas is saved.
    if alpha.min() < alpha.max() and (colour == colour[0, 0]).all():
        return alpha.copy(), "strokes read from the transparency"
    grey = image.mode in ("1", "LA") or (image.mode == "P" and (colour == colour[..., :1]).all())
    return colour[..., : 1 if grey else 3].copy(), "transparency ignored" if alpha.min() < 255 else ""

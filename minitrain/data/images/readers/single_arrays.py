"""Files that hold one array after a header: IDX (MNIST's format) and NumPy's npy."""

import io
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitrain.data.images.readers.formats import content_of
from minitrain.errors import UsageError

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: Path) -> NDArray[Any]:
    """Two zero bytes, the type, the number of axes, each axis's length (big-endian), then the values."""
    content = content_of(path)
    dtype, start = np.dtype(_IDX_TYPES[content[2]]), 4 + 4 * content[3]
    if len(content) < start:
        raise UsageError(f"{path}: cut short inside its header")
    shape = struct.unpack(f">{content[3]}I", content[4:start])
    if missing := start + math.prod(shape) * dtype.itemsize - len(content):
        claim = f"the shape {shape}, {'more' if missing > 0 else 'less'} than the file holds"
        raise UsageError(f"{path}: cut short or damaged: its header claims {claim}")
    return np.frombuffer(content, dtype, offset=start).reshape(shape)


def read_npy(content: bytes, origin: object) -> NDArray[Any]:
    stream = io.BytesIO(content)
    try:
        array: NDArray[Any] = np.lib.format.read_array(stream, allow_pickle=False)
    except Exception as error:  # A damaged header can raise nearly anything.
        if "allow_pickle" in str(error):
            raise UsageError(f"{origin}: holds pickled objects, which are unsafe to load") from error
        raise UsageError(f"{origin}: damaged, or its header claims more than the file holds") from error
    if stream.read(1):
        raise UsageError(f"{origin}: damaged: its header claims less than the file holds")
    return array

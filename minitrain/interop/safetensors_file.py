"""A safetensors file: a header of names, shapes and metadata, and then each tensor's bytes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from minitrain.errors import UsageError
from minitrain.files import write_bytes
from minitrain.nn.arrays import Array

SUFFIX = ".safetensors"
_FLOATS = ("F16", "BF16", "F32", "F64")


def metadata_of(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return dict(file.metadata() or {})


def shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    with _opened(path) as file:
        return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118


def read_tensor(path: Path, key: str) -> Array:
    """Half precision is widened. The file is opened anew, since what is read of an open one stays resident."""
    with _opened(path) as file:
        if (dtype := file.get_slice(key).get_dtype()) not in _FLOATS:
            raise UsageError(f"{key} in {path} is of type {dtype}; quantised weights cannot be loaded")
        if dtype == "BF16":
            import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16, and can take a second to load.
        tensor: Array = file.get_tensor(key)
    return tensor.astype(np.float32) if tensor.itemsize == 2 else tensor


def write_tensors(path: Path, tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    in_order = {key: np.asarray(tensor, order="C") for key, tensor in tensors.items()}  # It ignores strides.
    write_bytes(path, save(in_order, {"format": "pt", **metadata}))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "np") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path} cannot be read as safetensors: {error}") from error

"""Files of arrays: one in IDX (MNIST's format) or npy, or several with names like x_train in npz or HDF5."""

import io
import math
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitrain.data.images.limits import require_memory
from minitrain.data.images.readers.formats import content_of, unpacked, zip_members
from minitrain.data.images.readers.raw import ROLES, Raw
from minitrain.data.split_names import SPLITS, meaning, words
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


def read_npz(path: Path) -> dict[str | None, Raw]:
    with unpacked(path) as stream, zipfile.ZipFile(stream) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in zip_members(archive)}

        def read(key: str) -> NDArray[Any]:
            require_memory(members[key].file_size, f"{path} ({key})")
            return read_npy(archive.read(members[key]), f"{path} ({key})")

        return _pair_up(path, list(members), read)


def read_hdf5(path: Path) -> dict[str | None, Raw]:
    import h5py

    with unpacked(path) as stream, h5py.File(stream, "r") as file:
        keys: list[str] = []
        file.visititems(lambda key, item: keys.append(key) if isinstance(item, h5py.Dataset) else None)
        return _pair_up(path, keys, lambda key: _read_dataset(file[key], f"{path} ({key})"))


def _read_dataset(dataset: Any, origin: str) -> NDArray[Any]:
    from h5py.h5d import SPACE_STATUS_ALLOCATED

    # HDF5 answers with zeros for whatever was declared but never written.
    if dataset.size and dataset.id.get_space_status() != SPACE_STATUS_ALLOCATED:
        raise UsageError(f"{origin}: its header claims the shape {dataset.shape}, more than the file holds")
    require_memory(dataset.nbytes, origin)
    return np.array(dataset.asstr()[()], str) if dataset.dtype.kind == "O" else np.asarray(dataset[()])


def _pair_up(path: Path, keys: list[str], read: Callable[[str], NDArray[Any]]) -> dict[str | None, Raw]:
    """The arrays by split; the split is None where their names state none."""
    slots: dict[tuple[str | None, str], str] = {}
    for key in keys:
        role = meaning(key, ROLES) or ("images" if "data" in words(key) else None)
        role = "images" if len(keys) == 1 else role  # The name of the file says what a lone array is.
        if role is None or "names" in words(key):
            continue
        slot = (meaning(key, SPLITS), role)
        if slots.setdefault(slot, key) != key:
            raise UsageError(f"{path}: both {slots[slot]} and {key} could be the {role}; keep one of them")
    if not slots or any((split, "images") not in slots for split, _ in slots):
        found = ", ".join(keys[:12]) or "none"
        raise UsageError(f"{path}: expected arrays named x_train, y_train, x_test and y_test; found {found}")
    return {
        split: Raw(
            origin=f"{path} ({key})",
            images=read(key),
            labels=read(slots[split, "labels"]) if (split, "labels") in slots else None,
            labels_origin=f"{path} ({slots.get((split, 'labels'))})",
        )
        for (split, role), key in slots.items()
        if role == "images"
    }

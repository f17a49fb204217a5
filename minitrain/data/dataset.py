"""What every source of data becomes, however it was saved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitrain.errors import UsageError

ONE_ARRAY = (
    "a model takes one array and a loss one array of targets. Join the parts with np.concatenate, and take them "
    "apart in the first layer or in the loss"
)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Images (n, H, W, C) from 0 to 255, as uint8 unless some value is not whole, and labels (n,) int64."""

    images: NDArray[Any]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[NDArray[Any], np.int64]:
        return self.images[index], self.labels[index]

    def first(self, count: int | None) -> "Dataset":
        """A view of the first `count` examples; all of them if there are fewer, or for None."""
        if count is not None and count < 0:
            raise UsageError(f"cannot take the first {count} examples")
        return Dataset(self.images[:count], self.labels[:count])


@dataclass(frozen=True, eq=False)
class Data:
    """A training set and a test set."""

    train: Dataset
    test: Dataset
    class_names: tuple[str, ...]
    fingerprint: str  # SHA-256 of pixels, labels, shapes and split.
    description: str  # One line: what was chosen and detected.
    source: str  # Loads the same data again, from any folder.
    test_source: str | None = None  # The same for a test set that was named apart.
    bits: int | None = None  # How many are in use in its 16-bit image files.
    standardised: bool = False  # Stored with negative values, which are kept, times 255.


@dataclass(frozen=True, eq=False)
class Inputs:
    """Examples to predict. `labels` index `class_names`, which need not be the classes of any model."""

    images: NDArray[Any]
    labels: NDArray[np.int64] | None
    names: tuple[str, ...] | None
    class_names: tuple[str, ...] | None
    description: str


def collate(examples: Sequence[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Stack (x, y) pairs of arrays, PIL images or torch tensors. Images come out as (n, H, W, C)."""
    if not examples or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in examples):
        raise UsageError(
            "the default collate function needs (input, target) pairs; pass a `collate` of your own, which turns "
            "a list of examples into two arrays, the inputs and the targets"
        )
    return _stack([_input(x) for x, _ in examples]), _stack([as_array(y, "the targets") for _, y in examples])


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")  # Asking torch would mean importing it.


def as_array(value: Any, role: str) -> NDArray[Any]:
    if isinstance(value, Mapping):
        raise UsageError(f"{role} are a dict of {list(value)[:4]}, but {ONE_ARRAY}")
    try:
        return np.asarray(value.detach().cpu().numpy() if _is_tensor(value) else value)
    except ValueError as error:
        raise UsageError(f"{role} have parts of different shapes, but {ONE_ARRAY}") from error


def _input(x: Any) -> NDArray[Any]:
    if hasattr(x, "getbands"):  # A PIL image. In modes P and 1 its array would not hold brightness.
        return np.atleast_3d(x.convert({"P": "RGB", "1": "L"}[x.mode]) if x.mode in ("P", "1") else x)
    array = as_array(x, "the inputs")
    return array.transpose(1, 2, 0) if _is_tensor(x) and array.ndim == 3 else array


def _stack(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    for array in arrays:
        if array.shape != arrays[0].shape:
            raise UsageError(f"examples of shapes {arrays[0].shape} and {array.shape} cannot share a batch")
    return np.ascontiguousarray(np.stack(arrays))

"""Whatever a user calls a data set, as something that loads the examples at given places."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from minitrain import data
from minitrain.data.dataset import ONE_ARRAY, as_array
from minitrain.data.subset import across_classes
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.train.settings import Settings

Collate = Callable[[list[Any]], tuple[Array, Array]]


class Examples:
    """At most `limit` examples of a `Dataset`, a pair of arrays, an array of inputs, or a map-style set.

    A `Dataset` holds pixels from 0 to 255, so unless `preprocess` says otherwise they are divided by 255.
    """

    def __init__(
        self, source: Any, limit: int | None, collate: Collate | None, preprocess: data.Preprocess | None
    ) -> None:
        _require_one_input(source)
        self.has_targets = not (isinstance(source, np.ndarray) and collate is None)
        if isinstance(source, data.Dataset):
            source, preprocess = (source.images, source.labels), preprocess or data.Preprocess()
        elif not self.has_targets:
            source = (source, np.zeros(len(source)))  # Floats, so that nothing takes them for labels.
        is_pair = (
            isinstance(source, tuple) and len(source) == 2 and all(isinstance(a, np.ndarray) for a in source)
        )
        if is_pair and len(source[0]) != len(source[1]):
            raise UsageError(f"there are {len(source[0])} inputs but {len(source[1])} targets")
        self.arrays: tuple[Array, Array] | None = source if is_pair else None
        self._source = source
        self._collate = collate
        self._preprocess = preprocess
        available = len(source[0] if is_pair else source)
        self.count = min(available, limit or available)
        # Where in the source the examples are, unless they are its first.
        self.subset: Array | None = None
        if self.count < available:
            self.subset = across_classes(source[1] if is_pair else _labels_of(source), self.count)

    def like(self, source: Any, limit: int | None = None) -> "Examples":
        """More examples, collated and scaled like these."""
        return Examples(source, limit, self._collate, self._preprocess)

    def inputs_like(self, source: Any) -> "Examples":
        """As `like`, for a source that may be one array of inputs, which a collate function does not expect."""
        if (
            self._collate is None
            or not isinstance(source, np.ndarray)
            or source.dtype.hasobject
            or not self.count
        ):
            return self.like(source)
        example = (self.arrays[0][0], self.arrays[1][0]) if self.arrays else self._source[0]
        if (
            isinstance(example, tuple | list)
            and len(example) == 2
            and np.shape(example[0]) == source.shape[1:]
        ):
            return self.like([(x, example[1]) for x in source])
        collate = self._collate if isinstance(example, np.ndarray) else None
        return Examples(source, None, collate, self._preprocess)

    def load(self, indices: Array, settings: Settings, step: int = 0) -> tuple[Any, Any]:
        """The inputs and targets at `indices`, for training step `step` or, at 0, for evaluation.

        If there are no indices, both are None.
        """
        if not len(indices):
            return None, None
        places = self._places(indices)
        if self.arrays is None:
            x, targets = _collated(self._collate or data.collate, [self._source[int(at)] for at in places])
        else:
            x, targets = (array[places] for array in self.arrays)
            if self._collate is not None:
                x, targets = _collated(self._collate, list(zip(x, targets, strict=True)))
        if self._preprocess is not None:
            keys = {"seed": settings.seed, "step": step}
            x = self._preprocess(x, settings.master_dtype, training=step > 0, indices=indices, **keys)
        return x, targets

    def documents(self, indices: Array) -> Array | None:
        """For a packed set, which row of its window each token is from; otherwise None."""
        of_source = getattr(self._source, "documents", None)
        return np.asarray(of_source(self._places(indices))) if callable(of_source) and len(indices) else None

    def fingerprint(self, every: int = 1) -> str:
        """A hash of the arrays' rows. A map-style set may be huge or random, so only its length is known."""
        digest = hashlib.sha256(str(self.count).encode())
        for array in self.arrays or ():
            if not array.dtype.hasobject:
                chosen = slice(0, self.count, every) if self.subset is None else self.subset[::every]
                rows = np.ascontiguousarray(array[chosen])
                digest.update(rows.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def _places(self, indices: Array) -> Array:
        return indices if self.subset is None else self.subset[indices]


def _labels_of(source: Any) -> Array:
    """Those of a list of pairs, or a set's `targets`, as in torchvision. Others could take hours to read."""
    with suppress(AttributeError, TypeError, ValueError):
        labels = [int(label) for _, label in source] if isinstance(source, list) else source.targets
        if len(labels) == len(source):
            return np.asarray(labels)
    return np.empty(0)


def _require_one_input(source: Any) -> None:
    if isinstance(source, Mapping) and source and 0 not in source:
        raise UsageError(f"the data is a dict of {list(source)[:4]}; give a pair of arrays (inputs, targets)")
    if isinstance(source, tuple) and len(source) == 2:
        for role, part, other in zip(("inputs", "targets"), source, source[::-1], strict=True):
            if isinstance(part, tuple | Mapping) and isinstance(other, np.ndarray):
                raise UsageError(f"the {role} are a {type(part).__name__}, but {ONE_ARRAY}")


def _collated(collate: Collate, examples: list[Any]) -> tuple[Array, Array]:
    batch: Any = collate(examples)
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise UsageError(
            f"collate returned a {type(batch).__name__}{size}, but must return a pair of arrays (inputs, targets)"
        )
    x, targets = batch
    if isinstance(x, tuple | list) and len(x) != len(examples):  # NumPy would take its parts for examples.
        raise UsageError(f"the inputs from collate are a {type(x).__name__} of {len(x)}, but {ONE_ARRAY}")
    return as_array(x, "the inputs from collate"), as_array(targets, "the targets from collate")

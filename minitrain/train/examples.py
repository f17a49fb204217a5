"""Turn positions in any kind of data set into a micro-batch that a model can take."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from minitrain import data
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array, DType
from minitrain.nn.half import narrow
from minitrain.nn.layer import Context

Collate = Callable[[list[Any]], tuple[Array, Array]]


class Examples:
    """The first `limit` examples of a `Dataset`, a pair of arrays, an array of inputs, or a map-style set.

    A `Dataset` holds pixels from 0 to 255, so unless `preprocess` says otherwise they are divided by 255.
    """

    def __init__(
        self, source: Any, limit: int | None, collate: Collate | None, preprocess: data.Preprocess | None
    ) -> None:
        if isinstance(source, data.Dataset):
            source, preprocess = (source.images, source.labels), preprocess or data.Preprocess()
        elif isinstance(source, np.ndarray) and collate is None:
            source = (source, np.zeros(len(source), np.int64))
        is_pair = (
            isinstance(source, tuple) and len(source) == 2 and all(isinstance(a, np.ndarray) for a in source)
        )
        if is_pair and len(source[0]) != len(source[1]):
            raise UsageError(f"there are {len(source[0])} inputs but {len(source[1])} targets")
        self._arrays: tuple[Array, Array] | None = source if is_pair else None
        self._source = source
        self._collate = collate
        self._preprocess = preprocess
        available = len(source[0] if is_pair else source)
        self.count = min(available, limit or available)

    def load(self, context: Context, compute: DType, storage: DType) -> tuple[Array, Array]:
        """The inputs and targets at `context.indices`. Integer inputs, such as tokens, stay integers."""
        indices = context.indices
        assert indices is not None
        if self._arrays is None:
            x, targets = (self._collate or data.collate)([self._source[int(index)] for index in indices])
        else:
            x, targets = (array[indices] for array in self._arrays)
            if self._collate is not None:
                x, targets = self._collate(list(zip(x, targets, strict=True)))
        x = np.asarray(x)
        if self._preprocess is not None:
            keys = {"seed": context.seed, "step": context.step}
            x = self._preprocess(x, compute, training=context.training, indices=indices, **keys)
        is_index = x.dtype.kind == "i"
        return x if is_index else narrow(x.astype(compute, copy=False), storage), np.asarray(targets)

    def fingerprint(self) -> str:
        """A hash of the arrays. A map-style set may be huge or random, so only its length is known."""
        digest = hashlib.sha256(str(self.count).encode())
        for array in self._arrays or ():
            if not array.dtype.hasobject:
                digest.update(np.ascontiguousarray(array[: self.count]).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

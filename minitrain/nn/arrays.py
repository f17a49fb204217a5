"""The types of arrays, and of what holds them: a cache, and weights by name."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
# Whatever a layer's forward keeps for its backward: activations, never weights or views of weights.
Cache: TypeAlias = Any


class LazyWeights(Mapping[str, Array]):
    """A mapping that reads or computes one tensor at a time, so that nobody holds a whole model."""

    def __init__(self, names: Collection[str], read: Callable[[str], Array]) -> None:
        self._names = names
        self._read = read

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def arrays_in(cache: object) -> Iterator[Array]:
    if isinstance(cache, np.ndarray):
        yield cache
    elif isinstance(cache, list | tuple | dict):
        for item in cache.values() if isinstance(cache, dict) else cache:
            yield from arrays_in(item)

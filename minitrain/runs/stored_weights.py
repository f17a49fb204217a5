"""Weights on disk as a mapping that reads one tensor at a time, so that nobody holds a whole model."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from pathlib import Path

from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.runs.checkpoint_file import CheckpointReader


class StoredWeights(Mapping[str, Array]):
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


def checkpoint_step(path: Path) -> int:
    with closing(CheckpointReader(path)) as reader:
        return int(reader.state["position"]["step"])


def checkpoint_weights(path: Path, *, ema: bool = False) -> StoredWeights:
    """The master weights, or their average, and the buffers, without the optimiser's state."""
    groups = ("ema/" if ema else "weights/", "buffers/")
    with closing(CheckpointReader(path)) as reader:
        keys = {key.partition("/")[2]: key for key in reader.names() if key.startswith(groups)}
    if ema and not any(key.startswith("ema/") for key in keys.values()):
        raise UsageError(f"{path.parent} was trained without --ema, so it has no averaged weights")

    def read(name: str) -> Array:
        with closing(CheckpointReader(path)) as reader:
            return reader.read(keys[name])

    return StoredWeights(keys, read)

"""Weights on disk as a mapping that reads one tensor at a time, so that nobody holds a whole model."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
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


class CheckpointWeights(StoredWeights):
    """The master weights, or their average, and the buffers, without the optimiser's state.

    The file stays open, so all are of one `step` even if a run that is still training replaces it.
    """

    def __init__(self, path: Path, *, ema: bool = False) -> None:
        reader = CheckpointReader(path)
        weakref.finalize(self, reader.close)
        groups = ("ema/" if ema else "weights/", "buffers/")
        keys = {key.partition("/")[2]: key for key in reader.names() if key.startswith(groups)}
        if ema and not any(key.startswith("ema/") for key in keys.values()):
            raise UsageError(f"{path.parent} was trained without --ema, so it has no averaged weights")
        super().__init__(keys, lambda name: reader.read(keys[name]))
        self.step = int(reader.state["position"]["step"])

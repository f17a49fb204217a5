"""Move all tensors to and from a checkpoint, one unit at a time. Only rank 0 touches the file."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from minitrain.comm.shared_errors import on_each_rank, on_first_rank
from minitrain.engine.full_tensors import FullTensors
from minitrain.errors import RunError, UsageError
from minitrain.nn.arrays import Array, DType
from minitrain.runs.checkpoint_file import CheckpointReader, write_checkpoint


def save(whole: FullTensors, path: Path, state: dict[str, Any], notes: Mapping[str, Any]) -> None:
    if taken := notes.keys() & {*state, "checksums"}:
        raise UsageError(f"a note cannot be named {min(taken)!r}: the checkpoint needs that name")
    state = {**notes, **state}
    on_each_rank(whole.comm, lambda: _require_finite(whole, state))
    tensors = _tensors(whole)
    size = (
        sum(math.prod(whole.shapes[name]) for _, name in _contents(whole).values()) * _dtype(whole).itemsize
    )

    def take_part() -> None:
        try:
            if whole.comm.rank == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_checkpoint(path, tensors, size, state)
        except OSError as error:
            cause = error.strerror or error
            raise RunError(f"could not write {path}: {cause}. Any earlier checkpoint is intact") from error
        finally:
            for _ in tensors:  # Every rank joins every gather, even rank 0 after a failed write.
                pass

    on_each_rank(whole.comm, take_part)


def inspect(whole: FullTensors, path: Path) -> dict[str, Any]:
    """The checkpoint's state, once every tensor has proved whole and of the right shape. Changes nothing."""

    def verify() -> dict[str, Any]:
        contents, dtype = _contents(whole), _dtype(whole)
        with closing(CheckpointReader(path)) as reader:
            if differing := set(reader.names()) ^ set(contents):
                raise UsageError(f"{path} is from another model or optimiser: only one has {min(differing)}")
            for key, (_, name) in contents.items():
                tensor, shape = reader.read(key), whole.shapes[name]
                if (tensor.shape, tensor.dtype) != (shape, dtype):
                    found = f"{tensor.shape} {tensor.dtype}"
                    raise UsageError(f"{path} is from another model: {key} is {found}, not {shape} {dtype}")
            return reader.state

    with whole.comm.without_deadline():
        return on_first_rank(whole.comm, verify)


def load(whole: FullTensors, path: Path) -> None:
    """Take on the tensors of a checkpoint that has passed `inspect`."""
    reader = CheckpointReader(path) if whole.comm.rank == 0 else None
    for key, (array, name) in _contents(whole).items():
        tensor = reader.read(key) if reader else np.empty(whole.shapes[name], _dtype(whole))
        whole.put(array, name, whole.comm.broadcast(tensor))
    if reader:
        reader.close()
    whole.optimizer.publish()


def _contents(whole: FullTensors) -> dict[str, tuple[str, str]]:
    """(array, name) of every tensor in this model's checkpoint, by its path there."""
    contents = {f"buffers/{name}": ("buffers", name) for name in whole.buffers}
    for array in whole.optimizer.array_names:
        contents |= {f"{_group(array)}/{name}": (array, name) for name in whole.parameters}
    return contents


def _tensors(whole: FullTensors) -> Iterator[tuple[str, Array]]:
    for array in ("buffers", *whole.optimizer.array_names):
        names = whole.buffers if array == "buffers" else whole.parameters
        for name, tensor in whole.gather(names, lambda unit: unit.arrays[array]):  # noqa: B023
            yield f"{_group(array)}/{name}", tensor


def _require_finite(whole: FullTensors, state: dict[str, Any]) -> None:
    """Such weights are lost for good, and must not take the place of the last ones that were not."""
    owned = [(name, buffer.data) for name, buffer in whole.buffers.items()]
    for unit in whole.optimizer.units:
        owned += [(name, unit.arrays["weights"][part]) for name, (_, part) in unit.parts.items()]
    for name, values in owned:
        if not np.isfinite(values).all():
            raise RunError(
                f"{name} is not finite after step {state['position']['step']}, so nothing was saved, and any earlier "
                "checkpoint is intact. Try a lower --lr or --clip-norm; nn.check_gradients finds a faulty layer"
            )


def _group(array: str) -> str:
    return array if array in ("weights", "ema", "buffers") else f"optimizer/{array}"


def _dtype(whole: FullTensors) -> DType:
    return whole.optimizer.units[0].dtype

"""Move all tensors to and from a checkpoint, one unit at a time. Only rank 0 touches the file."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from operator import methodcaller
from pathlib import Path
from typing import Any, cast

import numpy as np

from minitrain.comm.shared_errors import on_each_rank, on_first_rank
from minitrain.engine.full_tensors import FullTensors
from minitrain.errors import RunError, UsageError
from minitrain.nn.arrays import Array
from minitrain.runs.checkpoint_file import CheckpointReader, write_checkpoint
from minitrain.runs.layer_settings import layer_settings, require_same_layers


def save(tensors: FullTensors, path: Path, state: dict[str, Any], notes: Mapping[str, Any]) -> None:
    frozen = [name for name, parameter in tensors.parameters.items() if parameter.frozen]
    state = state | {"layer_settings": layer_settings(tensors.model), "frozen_parameters": frozen}
    if taken := notes.keys() & {*state, "checksums"}:
        raise UsageError(f"a note cannot be named {min(taken)!r}: the checkpoint needs that name")
    state = {**notes, **state}
    on_each_rank(tensors.comm, lambda: _require_finite(tensors, state))
    gathered = _gathered(tensors)
    size = (
        sum(math.prod(tensors.shapes[name]) for _, name in _contents(tensors).values())
        * tensors.dtype.itemsize
    )

    def take_part() -> None:
        try:
            if tensors.comm.rank == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_checkpoint(path, gathered, size, state)
        except OSError as error:
            cause = error.strerror or error
            raise RunError(f"could not write {path}: {cause}. Any earlier checkpoint is intact") from error
        finally:
            for _ in gathered:  # Every rank joins every gather, even rank 0 after a failed write.
                pass

    on_each_rank(tensors.comm, take_part)


def load(tensors: FullTensors, path: Path, accept: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """Take on a checkpoint's tensors and return its state, unless it does not fit or `accept` raises.

    The file is opened once, so all is of one step even if a run that is still training replaces it.
    """
    comm = tensors.comm
    with ExitStack() as stack:

        def opened() -> CheckpointReader | None:
            return stack.enter_context(closing(CheckpointReader(path))) if comm.rank == 0 else None

        with comm.without_deadline():
            reader = on_each_rank(comm, opened)
            state, stored = on_first_rank(comm, lambda: _verified(tensors, cast(CheckpointReader, reader)))
        accept(state)
        on_first_rank(comm, lambda: require_same_layers(state.get("layer_settings", {}), tensors.model, path))
        for key, (array, name) in _contents(tensors).items():
            # A parameter that was frozen then has no state: its average starts at its weights, and all else at zero.
            key = f"weights/{name}" if array == "ema" and key not in stored else key
            tensor = np.zeros(tensors.shapes[name], tensors.dtype)
            if key in stored:
                tensor = comm.broadcast(reader.read(key) if reader else tensor)
            tensors.put(array, name, tensor)
    tensors.optimizer.publish(frozen_too=True)
    return state


def _verified(tensors: FullTensors, reader: CheckpointReader) -> tuple[dict[str, Any], set[str]]:
    """The checkpoint's state and its tensors' keys, once each has proved undamaged and of the right shape."""
    contents, stored = _contents(tensors), set(reader.names())
    frozen = set(reader.state.get("frozen_parameters", ()))
    frozen |= {name for name, parameter in tensors.parameters.items() if parameter.frozen}
    for key in sorted(stored ^ contents.keys()):
        name = key.split("/", 2 if key.startswith("optimizer/") else 1)[-1]
        # The optimiser state of weights that either side freezes may differ.
        if key.startswith("weights/") or name not in frozen:
            raise UsageError(f"{reader.path} is from another model or optimiser: only one has {key}")
    for key in filter(stored.__contains__, contents):
        tensor, shape = reader.read(key), tensors.shapes[contents[key][1]]
        if (tensor.shape, tensor.dtype) != (shape, tensors.dtype):
            found = f"{tensor.shape} {tensor.dtype}"
            raise UsageError(
                f"{reader.path} is from another model: {key} is {found}, not {shape} {tensors.dtype}"
            )
    return reader.state, stored


def _contents(tensors: FullTensors) -> dict[str, tuple[str, str]]:
    """(array, name) of every tensor in this model's checkpoint, by its key there."""
    return {_key(array, name): (array, name) for array, names in _names(tensors).items() for name in names}


def _names(tensors: FullTensors) -> dict[str, list[str]]:
    """For each array, the names of the tensors that have one."""
    names = {"buffers": list(tensors.model.named_buffers()), "weights": list(tensors.parameters)}
    for name in tensors.parameters:
        for array in tensors.optimizer.state_names(name):
            names.setdefault(array, []).append(name)
    return names


def _gathered(tensors: FullTensors) -> Iterator[tuple[str, Array]]:
    for array, names in _names(tensors).items():
        for name, tensor in tensors.gather(names, methodcaller("owned", array)):
            yield _key(array, name), tensor


def _key(array: str, name: str) -> str:
    return f"{array}/{name}" if array in ("weights", "ema", "buffers") else f"optimizer/{array}/{name}"


def _require_finite(tensors: FullTensors, state: dict[str, Any]) -> None:
    """Such weights are lost for good, and must not take the place of the last ones that were not."""
    owned = [(name, buffer.data) for name, buffer in tensors.own_buffers.items()]
    for each in tensors.optimizer.states:
        owned += [(name, each.weights[part]) for name, (_, part) in each.parts.items()]
    for name, values in owned:
        if not np.isfinite(values).all():
            raise RunError(
                f"{name} is not finite after step {state['position']['step']}, so nothing was saved, and any earlier "
                "checkpoint is intact. Try a lower --lr or --clip-norm; nn.check_gradients finds a faulty layer"
            )

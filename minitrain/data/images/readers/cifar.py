"""CIFAR's pickles, read without running any code that they name."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitrain.data.images.limits import require_memory
from minitrain.data.images.readers.formats import content_of
from minitrain.data.images.readers.raw import Raw
from minitrain.errors import UsageError


class _Record:
    """Stands in for NumPy's classes, and only keeps what the pickle would have built them from."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


_RECORDED = {"_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype"}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _RECORDED:
            return type(name, (_Record,), {})
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes for Python 2 to read.
            return lambda text, _: text.encode("latin-1")
        if (module, name) == ("__builtin__", "bytes"):
            return lambda: b""
        raise pickle.UnpicklingError(f"it would run {module}.{name}, which is not allowed")


def read_numbered(paths: dict[int, Path]) -> Raw:
    """data_batch_1, data_batch_2 and so on, as one split."""
    batches = [read_batch(path) for _, path in sorted(paths.items())]
    first = batches[0]
    if len(batches) == 1 and len(first.images) != 10_000:
        return first
    expected = max(*paths, 5 if len(first.images) == 10_000 else 1)  # The published set has five.
    if missing := next((number for number in range(1, expected + 1) if number not in paths), None):
        raise UsageError(f"{first.origin}: data_batch_{missing} is missing beside it")
    for batch in batches:
        if batch.images.shape[1:] != first.images.shape[1:] or batch.labels is None:
            raise UsageError(f"{batch.origin}: has no labels, or images of another size than {first.origin}")
    require_memory(sum(batch.images.nbytes for batch in batches) // 2, first.origin)  # Only the copy is new.
    first.images = np.concatenate([batch.images for batch in batches])
    first.labels = np.concatenate([batch.labels for batch in batches if batch.labels is not None])
    return first


def read_batch(path: Path) -> Raw:
    """A dict of `data`, (n, 3072) with the channels first, and `labels` or `fine_labels`."""
    batch = _unpickle(path)
    if "data" not in batch:
        raise UsageError(f"{path}: not a CIFAR batch: it has no entry named data")
    raw = Raw(str(path), _array(batch["data"], path))
    if raw.images.shape[1:] == (3072,):
        raw.images, raw.shaped = raw.images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), True
    labels = batch.get("fine_labels", batch.get("labels"))
    if labels is not None:
        raw.labels = _array(labels, path)
        if raw.labels.shape[:1] != raw.images.shape[:1]:  # Joining batches could hide this.
            raise UsageError(
                f"{path}: the counts differ: {raw.labels.shape} labels, {raw.images.shape} images"
            )
    meta = path.with_name("meta" if "fine_labels" in batch else "batches.meta")
    if meta.is_file():
        entries = _unpickle(meta)
        names = entries.get("fine_label_names", entries.get("label_names"))
        raw.class_names = [_text(name) for name in names] if isinstance(names, list) else None
    return raw


def _unpickle(path: Path) -> dict[str, Any]:
    stream = io.BytesIO(content_of(path))
    try:
        content = _Unpickler(stream, encoding="bytes").load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UsageError(f"{path}: a damaged, cut short or unsafe pickle: {error!s:.200}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path}: not a CIFAR batch: expected a dict with data and labels")
    return {_text(key): value for key, value in content.items()}


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _array(value: Any, path: Path) -> NDArray[Any]:
    try:
        if isinstance(value, list):
            return np.array([_build(item) if isinstance(item, _Record) else item for item in value])
        return _build(value)
    except (AttributeError, TypeError, ValueError, IndexError, OverflowError) as error:
        raise UsageError(f"{path}: an array in it is damaged or does not hold numbers") from error


def _build(record: _Record) -> NDArray[Any]:
    if type(record).__name__ == "scalar":
        (dtype, data), shape, fortran = record.arguments, (), False
    elif type(record).__name__ == "_frombuffer":
        data, dtype, shape, order = record.arguments
        fortran = order == "F"
    else:
        _, shape, dtype, fortran, data = record.state
    values = np.frombuffer(data, np.dtype(_text(dtype.state[1]) + _text(dtype.arguments[0])))
    return values.reshape(shape, order="F" if fortran else "C")

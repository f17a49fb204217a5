"""The file checkpoint.h5: whole tensors by name, and checksums. docs/run-folder.md gives the format."""

import errno
import io
import json
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from minitrain.errors import UsageError
from minitrain.files import replacing, to_json
from minitrain.nn.arrays import Array

FORMAT_VERSION = 1


class _ForgivingFile(io.FileIO):
    """Keeps a failed write from HDF5, which does not recover from one, and notes it in `error` instead."""

    error: OSError | None = None

    def write(self, data: Any, /) -> int:
        given = left = memoryview(data).cast("B")
        with self._noting_error():
            while left and not self.error:
                left = left[super().write(left) :]
        return len(given)

    def truncate(self, size: int | None = None, /) -> int:
        with self._noting_error():
            return super().truncate(size)
        return 0

    @contextmanager
    def _noting_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


class _Writer:
    def __init__(self, path: Path, size: int) -> None:
        """`size` is the tensors' bytes. A disk that cannot take them is not filled up to find that out."""
        import h5py

        disk = shutil.disk_usage(path.parent)
        if disk.total and disk.total - disk.used < size:
            raise OSError(errno.ENOSPC, f"No space left on device for {size:,} bytes")
        self._checksums: dict[str, int] = {}
        self._stream = _ForgivingFile(path, "w+")
        self._file = h5py.File(self._stream, "w", libver=("v110", "v110"))  # These checksum their metadata.

    def write(self, name: str, tensor: Array) -> None:
        self._file.create_dataset(name, data=tensor)
        self._checksums[name] = zlib.crc32(tensor.data)
        if self._stream.error:
            raise self._stream.error

    def commit(self, state: dict[str, Any]) -> None:
        text = to_json(state | {"checksums": self._checksums}).encode()
        self._file.create_dataset("state", data=np.frombuffer(text, np.uint8))
        self._file.attrs["state_checksum"] = zlib.crc32(text)
        self._file.attrs["format_version"] = FORMAT_VERSION
        self._file.close()
        self._stream.close()
        if self._stream.error:
            raise self._stream.error

    def abandon(self) -> None:
        for closable in (self._file, self._stream):
            with suppress(Exception):  # The first failure is the one to report.
                closable.close()


def write_checkpoint(
    path: Path, tensors: Iterable[tuple[str, Array]], size: int, state: dict[str, Any]
) -> None:
    """`tensors` are taken one at a time, and have `size` bytes in all. A failure leaves `path` as it was."""
    with replacing(path) as partial:
        writer = _Writer(partial, size)
        try:
            for name, tensor in tensors:
                writer.write(name, tensor)
            writer.commit(state)
        except BaseException:
            writer.abandon()
            raise


class CheckpointReader:
    """`state` is the run's position and settings. `read` returns a tensor only if its checksum is right."""

    def __init__(self, path: Path) -> None:
        import h5py

        self.path = path
        if not path.is_file():
            raise UsageError(f"there is no checkpoint at {path}")
        with self._refusing_damage(), ExitStack() as on_failure:
            self._file = on_failure.enter_context(h5py.File(path, "r", locking=False))
            version = int(self._file.attrs["format_version"])
            if version > FORMAT_VERSION:
                raise UsageError(
                    f"{path} has format version {version}, and this minitrain reads up to {FORMAT_VERSION}: "
                    "it was written by a newer minitrain, so upgrade"
                )
            text = self._file["state"][()].tobytes()
            if zlib.crc32(text) != self._file.attrs["state_checksum"]:
                raise ValueError("the state's checksum is wrong")
            self.state: dict[str, Any] = json.loads(text)
            self._checksums: dict[str, int] = self.state.pop("checksums")
            on_failure.pop_all()

    def names(self) -> list[str]:
        """Such as "weights/fc1.bias", "buffers/bn.running_var", "optimizer/m/fc1.bias" and "ema/fc1.bias"."""
        return list(self._checksums)

    def read(self, name: str) -> Array:
        with self._refusing_damage():
            tensor = np.asarray(self._file[name][()])
            if zlib.crc32(tensor.data) != self._checksums[name]:
                raise ValueError(f"the checksum of {name} is wrong")
            return tensor

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except PermissionError as error:
            raise UsageError(f"{self.path} cannot be read: permission denied") from error
        except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"{self.path} is damaged, or is no minitrain checkpoint: {error}") from error

"""The file checkpoint.h5: whole tensors by name, and checksums. docs/run-folder.md gives the format."""

import errno
import io
import json
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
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
        try:
            while left and not self.error:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error
        return len(given)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0


def write_checkpoint(
    path: Path, tensors: Iterable[tuple[str, Array]], size: int, state: dict[str, Any]
) -> None:
    """`tensors` are taken one at a time, and have `size` bytes in all. A failure leaves `path` as it was."""
    import h5py

    with replacing(path) as partial, _ForgivingFile(partial, "w+") as stream:
        disk = shutil.disk_usage(path.parent)
        if disk.total and disk.total - disk.used < size:  # Rather than fill the disk to find that out.
            raise OSError(errno.ENOSPC, f"No space left on device for {size:,} bytes")
        try:
            with h5py.File(stream, "w", libver=("v110", "v110")) as file:  # These checksum their metadata.
                checksums = {}
                for name, tensor in tensors:
                    file.create_dataset(name, data=tensor)
                    checksums[name] = zlib.crc32(tensor.data)
                    if stream.error:
                        raise stream.error
                text = to_json(state | {"checksums": checksums}).encode()
                file.create_dataset("state", data=np.frombuffer(text, np.uint8))
                file.attrs["state_checksum"] = zlib.crc32(text)
                file.attrs["format_version"] = FORMAT_VERSION
        finally:
            if stream.error:  # Closing writes too, and any complaint of HDF5's only follows from this.
                raise stream.error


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

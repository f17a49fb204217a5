"""Parse a source once, and let all processes on a machine map the same copy of the result.

An entry is one file: a line of JSON, the arrays' bytes, and a CRC-32 of all that. It appears by an atomic
rename, so reading takes no lock, and whoever has the old file mapped keeps it.
"""

import hashlib
import json
import math
import mmap
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minitrain import randomness
from minitrain.data.folders import cache_folder

MAX_BYTES = 4 * 10**9
MAX_ENTRIES = 32
_ALIGNMENT = 64
_SUFFIX = ".minitrain-cache"


class Entry(NamedTuple):
    arrays: dict[str, NDArray[Any]]
    facts: dict[str, Any]  # Anything that JSON can hold.


def cached(key: str, files: Iterable[str | Path], build: Callable[[], Entry]) -> Entry:
    """What `build` returns, read-only. It runs again only once one of `files`, or a reader, has changed."""
    code = Path(__file__).parent
    # The held-out examples depend on randomness.py too.
    stamp = _stamp([*files, *sorted(code.rglob("*.py")), randomness.__file__])
    name = hashlib.sha256(os.fsencode(f"{code} {key}")).hexdigest()[:32]
    entry = None
    for folder in _folders():
        path = folder / (name + _SUFFIX)
        if found := _read(path, stamp):
            return found
        from filelock import FileLock

        with ExitStack() as stack:
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                # Entries share 16 locks, because a lock file can never be safely deleted.
                stack.enter_context(FileLock(folder / f"{name[0]}.lock"))
            except (OSError, NotImplementedError):
                continue
            if found := _read(path, stamp):  # Another process built it while this one waited.
                return found
            entry = entry or build()
            with suppress(OSError):
                _evict(folder, sum(array.nbytes for array in entry.arrays.values()))
                _write(path, stamp, entry)
            if found := _read(path, stamp):
                return found
    entry = entry or build()  # Nowhere to write: each process keeps a copy of its own.
    for array in entry.arrays.values():
        array.flags.writeable = False
    return entry


def _folders() -> Iterator[Path]:
    yield cache_folder()
    with suppress(OSError):
        spare = Path(tempfile.gettempdir(), f"minitrain-cache-{os.getuid()}")
        spare.mkdir(mode=0o700, exist_ok=True)
        if spare.lstat().st_uid == os.getuid():  # Anyone could have made a folder of that name.
            yield spare


def _stamp(files: Iterable[str | Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with suppress(OSError):  # If it is gone, its reader will say so.
            status = os.stat(file)
            # ctime notices a file replaced by a tool that preserves mtime, such as cp -p or tar.
            digest.update(os.fsencode(f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"))
    return digest.hexdigest()


def _write(path: Path, stamp: str, entry: Entry) -> None:
    layout = {name: (array.dtype.str, array.shape) for name, array in entry.arrays.items()}
    header = json.dumps({"stamp": stamp, "facts": entry.facts, "layout": layout}).encode() + b"\n"
    partial = path.with_name(path.name + ".partial")
    try:
        with open(partial, "wb") as file:
            checksum = 0
            for block in [memoryview(header), *(np.ascontiguousarray(a).data for a in entry.arrays.values())]:
                padding = bytes(-(file.tell() + file.write(block)) % _ALIGNMENT)
                file.write(padding)
                checksum = zlib.crc32(padding, zlib.crc32(block, checksum))
            file.write(checksum.to_bytes(4, "little"))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read(path: Path, stamp: str) -> Entry | None:
    """The entry, or None if it is missing, stale or damaged."""
    try:
        with open(path, "rb") as file:
            header = json.loads(file.readline())
            offset = file.tell()
            if header["stamp"] != stamp:
                return None
            file.seek(0)
            checksum = 0
            while block := file.read(1 << 18):
                checksum = zlib.crc32(block, checksum)
            if checksum != 0x2144DF1C:  # The CRC-32 of any bytes followed by their own CRC-32.
                return None
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    arrays = {}
    for name, (dtype, shape) in header["layout"].items():
        offset += -offset % _ALIGNMENT
        arrays[name] = np.frombuffer(mapped, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes
    with suppress(OSError):
        os.utime(path)  # Recently used, so last to be evicted.
    return Entry(arrays, header["facts"])


def _evict(folder: Path, incoming: int) -> None:
    """Make room for a new entry by deleting those used least recently."""
    entries = []
    for path in folder.glob(f"*{_SUFFIX}*"):
        with suppress(OSError):
            entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    total = incoming
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), start=2):
        total += size
        if total > MAX_BYTES or count > MAX_ENTRIES:
            path.unlink(missing_ok=True)

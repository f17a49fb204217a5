"""Parse a source once, and let all processes on a machine map the same copy of the result.

An entry is a folder: a .npy file for each array, facts.json, and a checksum of those, which is written last.
So reading takes no lock. Files are deleted but never changed, so whoever has an old one mapped keeps it.
"""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minitrain import randomness, text_table
from minitrain.data.folders import cache_folder

MAX_BYTES = 4 * 10**9
MAX_ENTRIES = 32
_SUFFIX = ".images"


class CachedSet(NamedTuple):
    arrays: dict[str, NDArray[Any]]
    facts: dict[str, Any]  # Anything that JSON can hold.


def cached(key: str, files: Iterable[str | Path], build: Callable[[], CachedSet]) -> CachedSet:
    """What `build` returns, read-only. It runs again only once one of `files`, or a reader, has changed."""
    code = [
        *sorted(Path(__file__).parents[1].rglob("*.py")),
        Path(randomness.__file__),
        Path(text_table.__file__),
    ]
    name = hashlib.sha256(os.fsencode(f"{__file__} {key}")).hexdigest()[:32]
    folder = cache_folder() / f"{name}-{_stamp([*files, *code])}{_SUFFIX}"
    if found := _read(folder):
        return found
    from filelock import FileLock

    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Entries share 16 locks, because a lock file can never be safely deleted.
            stack.enter_context(FileLock(folder.parent / f"{name[0]}.lock"))
        if found := _read(folder):  # Another process built it while this one waited.
            return found
        entry = build()
        with suppress(OSError):  # With nowhere to write, each process keeps a copy of its own.
            _evict(name, sum(array.nbytes for array in entry.arrays.values()))
            _write(folder, entry)
        for array in entry.arrays.values():
            array.flags.writeable = False
        return _read(folder) or entry


def _stamp(files: Iterable[str | Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with suppress(OSError):  # If it is gone, its reader will say so.
            status = os.stat(file)
            # ctime notices a file replaced by a tool that preserves mtime, such as cp -p or tar.
            digest.update(os.fsencode(f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"))
    return digest.hexdigest()[:32]


def _write(folder: Path, entry: CachedSet) -> None:
    folder.mkdir()
    for name, array in entry.arrays.items():
        np.save(folder / name, np.ascontiguousarray(array))
    (folder / "facts.json").write_text(json.dumps(entry.facts))
    (folder / "checksum").write_text(_checksum(folder))


def _read(folder: Path) -> CachedSet | None:
    """The entry, or None if it is missing, unfinished or damaged."""
    with suppress(OSError, ValueError, EOFError):
        if (folder / "checksum").read_text() == _checksum(folder):
            arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in folder.glob("*.npy")}
            facts = json.loads((folder / "facts.json").read_text())
            with suppress(OSError):
                os.utime(folder)  # Recently used, so last to be evicted.
            return CachedSet(arrays, facts)
    return None


def _checksum(folder: Path) -> str:
    checksum = 0
    for path in [*sorted(folder.glob("*.npy")), folder / "facts.json"]:
        with path.open("rb") as file:
            while block := file.read(1 << 18):
                checksum = zlib.crc32(block, checksum)
    return str(checksum)


def _evict(name: str, incoming: int) -> None:
    """Make room for a new entry by deleting its older versions, and the entries used least recently."""
    entries = []
    for folder in cache_folder().glob(f"*{_SUFFIX}"):
        if folder.name.startswith(name):
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            size = sum(path.stat().st_size for path in folder.iterdir())
            entries.append((folder.stat().st_mtime_ns, size, folder))
    total = incoming
    for count, (_, size, folder) in enumerate(sorted(entries, reverse=True), start=2):
        total += size
        if total > MAX_BYTES or count > MAX_ENTRIES:
            shutil.rmtree(folder, ignore_errors=True)

"""Unpack a tar or zip file into a temporary folder, so that it is read like any other folder."""

import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from minitrain.data.images.readers.formats import format_of, unpacked, zip_members
from minitrain.errors import UsageError


def extract(path: Path, folder: Path) -> None:
    """Only regular files are unpacked."""
    is_zip = format_of(path) == "zip"
    with unpacked(path) as stream:
        for name, content in _zipped(stream) if is_zip else _tarred(stream):
            parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
            if ".." in parts:
                raise UsageError(f"{path}: its member {name!r} points outside the archive")
            target = folder.joinpath(*parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(target, "wb") as file:
                shutil.copyfileobj(content, file)


def _zipped(stream: IO[bytes]) -> Iterator[tuple[str, Any]]:
    archive = zipfile.ZipFile(stream)
    return ((item.filename, archive.open(item)) for item in zip_members(archive))


def _tarred(stream: IO[bytes]) -> Iterator[tuple[str, Any]]:
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        yield from ((item.name, tar.extractfile(item)) for item in tar if item.isfile() or item.islnk())
        # tarfile takes a missing or damaged header for the end, which would silently drop examples.
        stream.seek(tar.offset)
        if not stream.read().startswith(bytes(512)):  # Reaching the end also verifies the checksum.
            raise EOFError("the archive has no end marker")

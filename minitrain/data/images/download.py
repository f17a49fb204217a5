"""Download the files of a published image set."""

import hashlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from minitrain.data.downloading import download, locked_folder, on_own_mirrors
from minitrain.data.images.catalogue import PUBLISHED, find, missing_files
from minitrain.data.images.discovery import Found
from minitrain.data.images.readers.files import content_of
from minitrain.errors import UsageError


def fetch(name: str) -> tuple[Path, Found]:
    """Download the files that are missing. A file that is there is never replaced."""
    published = PUBLISHED[name]
    with locked_folder(name, published.folder) as folder:
        if located := find(name):  # Another process fetched it while this one waited.
            return located
        for file in missing_files(published, folder):
            download(
                name, addresses(name, file), folder / file, partial(_is_right, name, file), "mnist-sample"
            )
        if located := find(name):
            return located
        raise UsageError(f"{folder}: {name} is incomplete; delete what is there of it and try again")


def addresses(name: str, file: str) -> list[str]:
    """MNIST and Fashion-MNIST need a subfolder to share a mirror."""
    return on_own_mirrors(file, f"{name}/{file}") or [mirror + file for mirror in PUBLISHED[name].mirrors]


def _is_right(name: str, file: str, path: Path) -> bool:
    with suppress(UsageError):  # It cannot be unpacked.
        content = path.read_bytes() if file.endswith(".tar.gz") else content_of(path)
        return hashlib.md5(content, usedforsecurity=False).hexdigest() == PUBLISHED[name].md5[file]
    return False

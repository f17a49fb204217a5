"""Tiny Shakespeare: found on disk, or downloaded once and checked."""

import hashlib
from pathlib import Path

from minitrain.data.downloading import download, locked_folder, on_own_mirrors
from minitrain.data.folders import data_folders
from minitrain.errors import UsageError

FILE = "tinyshakespeare.txt"
ADDRESS = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def on_disk() -> Path | None:
    path = next(filter(Path.is_file, (folder / FILE for folder in data_folders())), None)
    if path and not _is_right(path):
        raise UsageError(
            f"{path} is not Tiny Shakespeare: its checksum differs. Delete it to download the text anew, or give "
            "its path as --data"
        )
    return path


def shakespeare() -> Path:
    """A file that is there is never replaced."""
    if path := on_disk():
        return path
    with locked_folder("shakespeare") as folder:
        if path := on_disk():  # Another process fetched it while this one waited.
            return path
        urls = on_own_mirrors(FILE, "input.txt") or [ADDRESS]
        download("shakespeare", urls, folder / FILE, _is_right, "opticks")
    return folder / FILE


def _is_right(path: Path) -> bool:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest() == SHA256

"""Download a file of a named data set: by one process, checked, and from the next address if one fails."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from minitrain.data.folders import data_folders
from minitrain.errors import UsageError
from minitrain.files import replacing

_TIMEOUT_SECONDS = 30


def on_own_mirrors(*paths: str) -> list[str]:
    """Each path on each host of MINITRAIN_MIRROR, which replace the usual ones."""
    mirrors = os.environ.get("MINITRAIN_MIRROR", "").replace(",", " ").split()
    return [f"{mirror.rstrip('/')}/{path}" for mirror in mirrors for path in paths]


@contextmanager
def locked_folder(name: str, below: str = ".") -> Iterator[Path]:
    """The place for this set in the first data folder that can be written to."""
    from filelock import FileLock

    for folder in (home / below for home in data_folders()):
        with ExitStack() as stack:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder / f".{name}.lock"))
            except (OSError, NotImplementedError):
                continue
            yield folder
            return
    raise UsageError(f"cannot write to {data_folders()[0]}; set MINITRAIN_DATA to a writable folder")


def download(
    name: str, urls: list[str], target: Path, is_right: Callable[[Path], bool], bundled: str
) -> None:
    """Call it inside `locked_folder`. The `bundled` set is the one to advise if this fails."""
    import pooch

    # pooch.retrieve would check the packed bytes, and would replace a file that it dislikes.
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=_TIMEOUT_SECONDS, chunk_size=1 << 16)
    failures = []
    for url in urls:
        print(f"Downloading {url} to {target.parent}", file=sys.stderr, flush=True)
        try:
            with replacing(target) as partial:
                downloader(url, str(partial), None)
                if not is_right(partial):
                    raise OSError(0, "wrong checksum")
            return
        except (OSError, ValueError) as error:  # The errors of requests are among these.
            failures.append(f"{url}: {_cause(error)}")
    raise UsageError(
        f"could not download {name} ({'; '.join(failures)}). Put {target.name} into {target.parent} yourself, "
        f"set MINITRAIN_MIRROR, or work offline with --data {bundled}"
    )


def _cause(error: Exception) -> str:
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"HTTP {status}"
    return getattr(error, "strerror", None) or type(error).__name__

"""Where data sets and the cache are kept, and what in a folder counts as data."""

import os
from pathlib import Path

from minitrain.data.split_names import is_hidden
from minitrain.runs.folder import CHECKPOINT, CONFIG, METRICS


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("MINITRAIN_CACHE") or f"{base}/minitrain")).absolute()


def data_folders() -> tuple[Path, Path]:
    """The user's data folder, and where downloads go when that one is read-only."""
    home = os.path.abspath(os.path.expanduser(os.environ.get("MINITRAIN_DATA") or "data"))
    return Path(home), cache_folder() / "downloads"


def lies_inside(path: str | Path, folder: str | Path) -> bool:
    """Also if it is a link out of that folder, or is reached through a link into it."""
    return Path(folder).resolve() in (*map(Path.resolve, Path(path).parents), *Path(path).resolve().parents)


def listing(folder: Path) -> tuple[list[str], list[Path]]:
    """The names of its files, and its subfolders. Both are sorted, and leave out hidden ones and runs."""

    def fail(error: OSError) -> None:
        raise error

    _, folders, files = next(os.walk(folder, onerror=fail))
    visible = [folder / name for name in sorted(folders) if not is_hidden(name)]
    visible = [inner for inner in visible if not _is_run_folder(inner)]
    return [name for name in sorted(files) if not is_hidden(name)], visible


def files_under(folder: Path, ancestors: tuple[Path, ...] = ()) -> list[str]:
    """Paths in sorted order, a folder's own files before those of its subfolders."""
    if (real := folder.resolve()) in ancestors:  # A link that leads back up.
        return []
    names, folders = listing(folder)
    below = [path for inner in folders for path in files_under(inner, (*ancestors, real))]
    return [os.path.join(folder, name) for name in names] + below


def _is_run_folder(path: Path) -> bool:
    """A run's folder or its export, which may lie among the data but is no part of it."""
    written = (METRICS, CHECKPOINT, "model.safetensors")
    return os.path.isfile(path / CONFIG) and any(os.path.isfile(path / name) for name in written)

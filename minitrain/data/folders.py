"""Where data sets and the cache are kept."""

import os
from pathlib import Path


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

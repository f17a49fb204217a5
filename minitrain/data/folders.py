"""Where data sets and the cache are kept."""

import os
from pathlib import Path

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


def is_run_folder(path: Path) -> bool:
    """A run's folder or its export, which may lie among the data but is no part of it."""
    written = (METRICS, CHECKPOINT, "model.safetensors")
    return os.path.isfile(path / CONFIG) and any(os.path.isfile(path / name) for name in written)

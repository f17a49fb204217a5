"""Write a starter or a bundle whole or not at all: half of one would be refused as a folder in use."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from minitrain.errors import UsageError


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder; nothing was written")


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    require_unused(folder)
    _write_all({folder / name: content for name, content in files.items()})


def write_file(path: Path, content: bytes) -> None:
    if path.exists():
        raise UsageError(f"{path} exists already; nothing was written")
    _write_all({path: content})


def render(template: str, **values: object) -> bytes:
    import jinja2

    text = (Path(__file__).parent / "templates" / f"{template}.j2").read_text(encoding="utf-8")
    options = jinja2.Environment(
        keep_trailing_newline=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    return options.from_string(text).render(values).encode()


def _write_all(files: Mapping[Path, bytes]) -> None:
    new = {part for path in files for part in (path.resolve(), *path.resolve().parents) if not part.exists()}
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except BaseException:
        for path in new:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.is_file():
                path.unlink()
        raise

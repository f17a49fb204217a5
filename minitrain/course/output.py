"""Write a starter or a bundle whole or not at all: half of one would be refused as a folder in use."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from minitrain.errors import UsageError


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder; nothing was written")


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    require_unused(folder)
    with _undone_on_failure([folder / name for name in files]):
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def write_file(path: Path, content: bytes) -> None:
    if path.exists():
        raise UsageError(f"{path} exists already; nothing was written")
    with _undone_on_failure([path]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def render(template: str, **values: object) -> bytes:
    import jinja2

    text = (Path(__file__).parent / "templates" / f"{template}.j2").read_text(encoding="utf-8")
    options = jinja2.Environment(
        keep_trailing_newline=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    return options.from_string(text).render(values).encode()


@contextmanager
def _undone_on_failure(paths: list[Path]) -> Iterator[None]:
    new = {part for path in paths for part in (path.resolve(), *path.resolve().parents) if not part.exists()}
    try:
        yield
    except BaseException:
        for path in new:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.is_file():
                path.unlink()
        raise

"""Check where a command is asked to write, before it does any work."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from minitrain.errors import UsageError, import_extra
from minitrain.runs.folder_writer import named_folder

_ADVICE = "choose another --out, or use --overwrite"
_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def folder_name(text: str) -> Path:
    """An argument's type. argparse shows only its own kind of error."""
    try:
        return named_folder(text)
    except UsageError as error:
        raise ArgumentTypeError(str(error)) from error


def require_picture(flag: str, path: Path) -> None:
    if path.suffix.lower() not in _PICTURES or path.is_dir():
        raise UsageError(f"{flag} must be a file that ends in {', '.join(_PICTURES)}, not {path}")
    import_extra("matplotlib", f"{flag} FILE")


def claim_file(out: Path, overwrite: bool, is_ours: Callable[[Path], bool] = lambda path: False) -> None:
    """A file that `is_ours`, such as an earlier report, may be replaced without asking."""
    if out.exists() and not out.is_file():
        raise UsageError(f"{out} is not a file; give --out a file's name")
    if out.exists() and not (overwrite or is_ours(out)):
        raise UsageError(f"{out} exists; {_ADVICE}")
    out.parent.mkdir(parents=True, exist_ok=True)


def claim_folder(out: Path, overwrite: bool) -> Path:
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file, so it cannot hold the run folders")
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()) and not overwrite:
        raise UsageError(f"{out} is not empty; {_ADVICE}")
    return out

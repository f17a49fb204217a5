"""What `--data` means for a language model: a name, UTF-8 text, or a file of tokens."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minitrain.data.folders import lies_inside
from minitrain.data.text.shakespeare import shakespeare
from minitrain.data.text.windows import TokenFile
from minitrain.errors import UsageError

OPTICKS = Path(__file__).with_name("opticks.txt")
NAMES = ("opticks", "shakespeare")
TRAIN, TEST = "train.bin", "val.bin"  # nanoGPT's names.

_LLM_C_MAGIC = (20240520, 20240801)


@dataclass(frozen=True)
class Corpus:
    source: str  # A name, or an absolute path.
    content: str | TokenFile
    test: TokenFile | None = None  # Where a folder has a test set of its own.


def read_corpus(source: str, without: str | None = None) -> Corpus:
    """A folder of text leaves out the file or folder `without`, its test set, if that lies inside it."""
    if source in NAMES:
        return Corpus(source, read_text(OPTICKS if source == "opticks" else shakespeare()))
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if not source or not os.path.exists(path):
        raise UsageError(f"{source!r} is neither a file, a folder nor a text's name ({', '.join(NAMES)})")
    if (path / TRAIN).exists():
        test = read_tokens(path / TEST) if (path / TEST).exists() else None
        return Corpus(str(path), read_tokens(path / TRAIN), test)
    if _holds_tokens(path):
        return Corpus(str(path), read_tokens(path))
    files = _texts_in(path) if path.is_dir() else [path]
    if without and without not in NAMES and lies_inside(without, path):
        files = [file for file in files if not file.resolve().is_relative_to(Path(without).resolve())]
        if not files:
            raise UsageError(f"{path} holds nothing to train on besides its test set, {without}")
    text = "".join(map(read_text, files))
    if not text:
        raise UsageError(f"{path} is empty: it holds no text")
    return Corpus(str(path), text)


def read_text(path: Path) -> str:
    """A byte-order mark is dropped, and Windows' line ends are read as "\\n"."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        found = f"it has byte 0x{error.object[error.start]:02x} at position {error.start:,}"
        raise UsageError(f"{path} is not UTF-8 text: {found}. Save it as UTF-8") from error
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text: it has zero bytes, as UTF-16 does. Save it as UTF-8")
    return text


def read_tokens(path: Path) -> TokenFile:
    """A one-dimensional .npy file of integers, or raw little-endian uint16."""
    size = path.stat().st_size
    if not size:
        raise UsageError(f"{path} is empty: it holds no tokens")
    if path.suffix.lower() != ".npy":
        if size % 2:
            raise UsageError(f"{path} has an odd number of bytes, {size:,}, so it is not raw uint16 tokens")
        if np.isin(np.fromfile(path, "<i4", count=1), _LLM_C_MAGIC).any():
            raise UsageError(
                f"{path} starts with llm.c's 1,024-byte header; save the tokens after it as .npy"
            )
        return TokenFile(path, np.dtype("<u2"), 0, size // 2)
    try:
        array = np.lib.format.open_memmap(path, "r")  # type: ignore[no-untyped-call, unused-ignore]
    except Exception as error:  # Its header parser raises several kinds.
        raise UsageError(f"{path} is not a whole .npy file of tokens: {error}") from error
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UsageError(
            f"{path} must hold one row of integer tokens, not {array.dtype} values of shape {array.shape}"
        )
    return TokenFile(path, array.dtype, array.offset, len(array))


def _holds_tokens(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".bin") and path.is_file()


def _texts_in(folder: Path) -> list[Path]:
    """Every file under it that is not hidden, in the order of their paths."""
    files: list[Path] = []
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith("."):
            continue
        if _holds_tokens(path):
            raise UsageError(
                f"{path} is no text, and a folder of tokens needs a {TRAIN}. Name the file itself with --data, "
                "and a test set with --test-data"
            )
        files += _texts_in(path) if path.is_dir() else [path]
    return files

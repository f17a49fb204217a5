"""Open a file whether or not it is packed, and tell its format from its bytes rather than its name."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from minitrain.data.images.limits import require_memory
from minitrain.data.split_names import is_hidden
from minitrain.errors import UsageError

_PACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_FORMATS = {
    "IDX": rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x04]",
    "HDF5": rb"(.{512})?\x89HDF",
    "npy": rb"\x93NUMPY",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "tar": rb".{257}ustar",
    "pickle": rb"\x80[\x02-\x05]|\(dp\d|}q",
    "image": rb"\x89PNG|\xff\xd8\xff|GIF8|BM....\0\0|II\*\0|MM\0\*|RIFF....WEBP|P[1-6]\s+[#\d]",
}
_OTHER_FORMATS = {b"MATLAB ": "a MATLAB file", b"PAR1": "a Parquet file"}
_HEAD_BYTES = 1 << 16
CONVERT = "which minitrain does not read; 'Other formats' in docs/data.md shows how to convert it"
NOT_PIXELS = "not a table with one image per row; if it labels image files, name their folder instead"


def zip_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    files = [member for member in archive.infolist() if not member.is_dir()]
    return [member for member in files if not any(map(is_hidden, Path(member.filename).parts))]


@contextmanager
def unpacked(path: Path) -> Iterator[BinaryIO]:
    """The file's content, through gzip, bzip2, xz or a zip of one file. Damage becomes a UsageError."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(open(path, "rb"))
            for _ in range(2):  # Some servers pack a packed file again.
                start = stream.read(8)
                stream.seek(0)
                for magic, unpack in _PACKERS.items():
                    if start.startswith(magic):
                        stream = stack.enter_context(unpack(stream))
                if start.startswith(b"PK\x03\x04"):
                    archive = stack.enter_context(zipfile.ZipFile(stream))
                    members = zip_members(archive)
                    stream.seek(0)
                    if len(members) == 1 and not members[0].filename.endswith(".npy"):
                        stream = stack.enter_context(archive.open(members[0]))
            yield stream
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # Each decompressor and reader reports damage in ways of its own.
        if isinstance(error, OSError) and error.strerror:
            raise UsageError(f"{path}: cannot be read: {error.strerror}") from error
        raise UsageError(f"{path}: damaged or cut short ({error})") from error


def content_of(path: Path) -> bytes:
    """All of it, unpacked. A packed file's size is not known beforehand, so memory is checked as it grows."""
    require_memory(path.stat().st_size, path)
    content = io.BytesIO()
    with unpacked(path) as stream:
        while content.write(stream.read(1 << 24)):
            require_memory(content.tell() // 2, path)  # Half of what it takes is held already.
    return content.getvalue()


def has_rows_of_numbers(path: Path) -> bool:
    """A quick look that tells pixels from a narrow table, such as Kaggle's sample_submission.csv."""
    with unpacked(path) as stream:
        start = stream.read(16 * _HEAD_BYTES).replace(b"\0", b"")
    separators = 15 if re.search(rb"\.[A-Za-z]{3}", start) else 3  # Beside a file's name, four may be a box.
    return bool(re.search(rb'(\d"?[,;|\t ][ "]*(?=[-.\d])[-+.\deE]*?){%d}' % separators, start))


def refuse_placeholder(start: bytes, origin: object) -> None:
    """Name the things that end up where a data file should be."""
    text = start[:1024].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start.removeprefix(b"\xef\xbb\xbf").strip():
        raise UsageError(f"{origin}: the file is empty")
    if text.startswith(b"version https://git-lfs"):
        raise UsageError(f"{origin}: a Git LFS pointer, not the data; fetch it with `git lfs pull`")
    if re.match(rb"<(!doctype|!--|html|head|body|\?xml|h1|title|error)", text):
        raise UsageError(f"{origin}: an HTML or XML page, not data; probably the error of a failed download")


def format_of(path: Path) -> str:
    """One of IDX, HDF5, npy, npz, zip, tar, pickle, image and CSV."""
    with unpacked(path) as stream:
        start = stream.read(_HEAD_BYTES)
        refuse_placeholder(start, path)
        found = next((name for name, magic in _FORMATS.items() if re.match(magic, start, re.DOTALL)), None)
        if found == "zip":
            names = [member.filename for member in zip_members(zipfile.ZipFile(stream))]
            if "[Content_Types].xml" in names or "content.xml" in names:
                raise UsageError(f"{path}: a spreadsheet or office document; save it as CSV")
            if names and all(name.endswith(".npy") and "/" not in name for name in names):
                return "npz"
    if found:
        return found
    for magic, name in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise UsageError(f"{path}: {name}, {CONVERT}")
    if re.match(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"', start):
        raise UsageError(f"{path}: holds JSON, not images; rows of text are for --recipe gpt or llama")
    if start.startswith((b"\xff\xfe", b"\xfe\xff")) or not re.search(rb"[\0-\x08]", start):
        return "CSV"
    raise UsageError(f"{path}: cut short, or in a format {CONVERT}")

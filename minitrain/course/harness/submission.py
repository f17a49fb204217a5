"""Pack the graded files, and find them again in a folder or an archive.

An archive is never unpacked to disk. Only the graded files are read, into memory and under a size limit.
"""

import bz2
import gzip
import lzma
import os
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from .manifest import ANSWERS, Assignment, CourseError

FILE_BYTES = 1_000_000
ARCHIVE_BYTES = 300_000_000  # Unpacked. Generous, since students do pack their virtual environments.
_MEMBERS = 50_000
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}
_DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
)

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz")
_LOOSE = (".py", ".md")

# What Canvas and Moodle put before a file's name. They and browsers also number further copies.
CANVAS = re.compile(r"(?P<student>[^_]+)(?P<late>_late)?_(?P<id>\d+)_(?P<file>\d+)_(?=.)", re.IGNORECASE)
MOODLE = re.compile(r"(?P<student>.+?)_(?P<id>\d+)_assignsubmission_[a-z]+_?")
_COPY = re.compile(r"(-\d+| ?\(\d+\))+$")

Member = tuple[PurePosixPath, Callable[[], IO[bytes] | None]]


class NoGradedFile(CourseError):
    """A submission has none of the files that were looked for."""


def pack(assignment: Assignment, archive: Path) -> list[str]:
    """Returns what was packed. An earlier archive stays until the new one is whole."""
    if missing := [name for name in assignment.graded_files if not (assignment.folder / name).is_file()]:
        raise CourseError(f"cannot hand in without {', '.join(missing)}")
    names = [name for name in (*assignment.graded_files, ANSWERS) if (assignment.folder / name).is_file()]
    draft = archive.with_suffix(".draft")
    try:
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
            for name in names:
                packed.write(assignment.folder / name, name)
        draft.replace(archive)
    finally:
        draft.unlink(missing_ok=True)
    return names


def read_submission(paths: Sequence[Path], wanted: Sequence[str]) -> dict[str, bytes]:
    """Those of the `wanted` files that one student's `paths` hold: in place, inside a further folder, or loose.

    An archive in a folder supplies only what the folder lacks, since it may be an old `make handin`.
    """
    places = [path for path in paths if path.is_dir() or path.suffix.lower() in _LOOSE + _ARCHIVES]
    found = _read(places or paths[:1], wanted)
    if lacking := [name for name in wanted if name not in found]:
        inside = [inner for path in places if path.is_dir() for inner in sorted(path.glob("[!.]*"))]
        archives = [p for p in inside if p.suffix.lower() in _ARCHIVES and stat.S_ISREG(p.lstat().st_mode)]
        found |= _read(archives, lacking)
    if not found:
        raise NoGradedFile(f"{paths[0].name} holds none of the graded files: {', '.join(wanted)}")
    return found


def _read(paths: Sequence[Path], wanted: Sequence[str]) -> dict[str, bytes]:
    found: dict[str, list[tuple[tuple[bool, bool, int], PurePosixPath, bytes]]] = {}
    for path in paths:
        try:
            for member, open_member in _members(path):
                for name in wanted:
                    if (distance := _distance(member, PurePosixPath(name))) and (stream := open_member()):
                        with stream:
                            content = stream.read(FILE_BYTES + 1)
                        copies = found.setdefault(name, [])
                        if (distance, content) not in [(copy[0], copy[2]) for copy in copies]:
                            copies[:] = sorted([*copies, (distance, member, content)])[:2]
        except CourseError:
            raise
        except _DAMAGE as error:
            raise CourseError(f"{path.name} is no readable folder, zip, tar or .py file ({error})") from error
    for (distance, member, content), *others in found.values():
        if len(content) > FILE_BYTES:
            raise CourseError(f"{str(member)!r} is larger than the limit of {FILE_BYTES:,} bytes")
        if others and others[0][0] == distance:
            names = " with ".join(path.name for path in paths)
            raise CourseError(f"{names} holds both {str(member)!r} and {str(others[0][1])!r}; keep one")
    return {name: copies[0][2] for name, copies in found.items()}


def _distance(member: PurePosixPath, wanted: PurePosixPath) -> tuple[bool, bool, int] | None:
    """How far `member` is from where `wanted` belongs, or None if it is another file."""
    prefix = MOODLE.match(member.stem) or CANVAS.match(member.stem)
    stem = _COPY.sub("", member.stem[prefix.end() if prefix else 0 :])
    if wanted.name not in (member.name, stem + member.suffix) or any(map(_is_foreign, member.parts[:-1])):
        return None
    in_place = member.parts[-len(wanted.parts) :] == wanted.parts
    if not in_place and "minitrain" in member.parts:  # minitrain/zero3.py is not parallel/zero3.py.
        return None
    return not in_place, member.name != wanted.name, len(member.parts)


def _is_foreign(folder: str) -> bool:
    """An installed minitrain in the student's virtual environment is not the student's work."""
    return folder.startswith(".") or folder in ("site-packages", "__MACOSX", "__pycache__")


def _members(path: Path) -> Iterator[Member]:
    """Regular files only: a link could point at anything on the grader's machine."""
    if path.is_dir():
        for folder, inner, names in os.walk(path):
            inner[:] = [name for name in inner if not _is_foreign(name)]
            for file in (Path(folder, name) for name in names):
                if stat.S_ISREG(file.lstat().st_mode):
                    yield PurePosixPath(file.relative_to(path)), partial(_open, file)
    elif not path.is_file():
        raise CourseError(f"there is no file or folder {path}")
    elif path.suffix in _LOOSE:
        yield PurePosixPath(path.name), partial(_open, path)
    else:
        total = 0
        for count, (name, size, open_member) in enumerate(_archive_members(path), 1):
            member, total = PurePosixPath(name.replace("\\", "/")), total + size
            if member.is_absolute() or ".." in member.parts:
                raise CourseError(f"{path.name}: its member {name!r} points outside the archive")
            if total > ARCHIVE_BYTES or count > _MEMBERS:
                raise _too_large(path)
            if open_member:
                yield member, open_member


def _archive_members(path: Path) -> Iterator[tuple[str, int, Callable[[], IO[bytes] | None] | None]]:
    with _open(path) as file:
        magic = file.read(2)
    if magic == b"PK":
        with zipfile.ZipFile(path) as archive:
            for item in archive.infolist():
                if item.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile("unusual compression")  # zipfile cannot bound its output.
                regular = not item.is_dir() and not stat.S_ISLNK(item.external_attr >> 16)
                yield item.filename, item.file_size, partial(archive.open, item) if regular else None
        return
    with _UNPACKERS.get(magic, _open)(path) as stream:
        # Read it all first: tarfile trusts the sizes in headers, and stops short of the checksum.
        while stream.read(1 << 20):
            if stream.tell() > ARCHIVE_BYTES:
                raise _too_large(path)
        stream.seek(0)
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            for entry in tar:
                yield entry.name, entry.size, partial(tar.extractfile, entry) if entry.isfile() else None


def _too_large(path: Path) -> CourseError:
    limit = f"{ARCHIVE_BYTES // 10**6} MB or {_MEMBERS:,} files"
    return CourseError(f"{path.name} unpacks to more than {limit}; use `make handin`")


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")

"""From a path to the one data set at it: a file, its folder, or a folder above."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from minitrain.data.folders import listing
from minitrain.data.images.families import Member, looks_like_data, plain_words, read_family, without_copies
from minitrain.data.images.readers import archives, label_tables, pictures
from minitrain.data.images.readers.formats import NOT_PIXELS, format_of, has_rows_of_numbers
from minitrain.data.images.readers.raw import Raw
from minitrain.data.split_names import SPLITS, is_hidden, meaning, plain_split
from minitrain.errors import UsageError

MAX_DEPTH = 3
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")


@dataclass(frozen=True)
class Found:
    """A data set that has been located but not read. `read(image size)` gives its format and splits."""

    place: Path
    files: list[str]
    read: Callable[[int | None], tuple[str, dict[str, Raw]]]
    members: tuple[Member, ...] = ()


class NothingFound(UsageError):
    """The folder holds nothing that even looks like data."""


def discover(path: Path, *, alone: bool = False) -> Found:
    """Naming one split's file or folder brings in the other splits, unless it is wanted `alone`."""
    if path.is_file():
        return _from_file(path, alone)
    if not path.is_dir():
        raise UsageError(f"{path}: not a regular file or a folder")
    siblings = _split_folders(path.parent) if plain_split(path.name) and not alone else {}
    if path in siblings.values() and (found := _picture_set(path.parent, siblings)):
        return found[0]
    rejected: list[UsageError] = []
    sets = _joined(_sets_in(path, MAX_DEPTH, rejected)) or _last_resort(path)
    if len(sets) > 1:
        places = ", ".join(os.path.relpath(found.place, path) for found in sets[:8])
        raise UsageError(f"{path}: holds {len(sets)} data sets ({places}); name one of them")
    if sets:
        return sets[0]
    if rejected:
        raise rejected[0]
    raise NothingFound(
        f"{path}: no file in it is named like IDX, HDF5, npz, CIFAR, CSV or an image; "
        "name the files yourself with --data FILE --test-data FILE"
    )


def _joined(sets: list[Found]) -> list[Found]:
    """Files in folders of their own are one set if each folder holds another split of one family."""
    members = [
        replace(member, split=member.split or meaning(member.path.parent.name, SPLITS))
        for found in sets
        for member in found.members
    ]
    splits = {member.split for member in members}
    parts = {(member.path.parent, member.split) for member in members}
    apart = len(sets) == len(parts) == len(splits - {None}) > 1 and all(found.members for found in sets)
    return [_family_set(members)] if apart and len({member.family for member in members}) == 1 else sets


def _listing(folder: Path) -> tuple[list[str], list[Path]]:
    try:
        return listing(folder)
    except OSError:  # In the search for data, a folder that may not be listed counts as empty.
        return [], []


def _members_in(folder: Path) -> list[Member]:
    files, folders = _listing(folder)
    paths = [folder / name for name in files if not pictures.is_picture(name)]
    for inner in folders:  # Some unzip tools put each file into a folder of its own name.
        if looks_like_data(inner.name) and not plain_split(inner.name):
            paths += [inner / name for name in _listing(inner)[0] if _wraps(inner, name)]
    return [Member.of(path) for path in paths]


def _wraps(folder: Path, name: str) -> bool:
    return plain_words(folder.name) == plain_words(name)


def _family_set(members: list[Member], named: Path | None = None) -> Found:
    place = named or members[0].path
    files = [str(member.path) for member in members]
    files += [str(path) for path in sorted(place.parent.glob("*meta"))]  # CIFAR's class names.
    return Found(place, files, lambda size: read_family(without_copies(members, named), size), tuple(members))


def _from_file(path: Path, alone: bool) -> Found:
    file_format, named = format_of(path), Member.of(path)
    if file_format in ("zip", "tar"):
        return _archive_set(path)
    if file_format == "image" or not (named.split or named.role):
        return _family_set([named], path)
    folder = path.parent.parent if _wraps(path.parent, path.name) else path.parent
    members = [
        member
        for member in _members_in(folder)
        if member.path != path and member.family == named.family and bool(member.split) == bool(named.split)
        if (member.split == named.split and not member.batch) or not alone
        if member.split or member.role
    ]
    return _family_set([named, *members], path)


def _archive_set(path: Path) -> Found:
    def read(size: int | None) -> tuple[str, dict[str, Raw]]:
        with tempfile.TemporaryDirectory(prefix="minitrain-") as folder:
            try:
                archives.extract(path, Path(folder))
                name, splits = discover(Path(folder)).read(size)
            except UsageError as error:  # Messages speak of the archive, not of the temporary folder.
                raise UsageError(str(error).replace(folder, str(path))) from error
        for raw in splits.values():
            raw.origin = raw.origin.replace(folder, str(path))
            raw.why_unlabelled = raw.why_unlabelled.replace(folder, str(path))
            raw.labels_origin = raw.labels_origin and raw.labels_origin.replace(folder, str(path))
        return f"{name} in an archive", splits

    return Found(path, [str(path)], read)


def _split_folders(folder: Path) -> dict[str, Path]:
    """The subfolders by split. A folder `train` without a second split beside it may be a class."""
    folders = _listing(folder)[1]
    splits: dict[str, Path] = {}
    for inner in folders:
        if (split := plain_split(inner.name)) and splits.setdefault(split, inner) != inner:
            raise UsageError(f"{splits[split]} and {inner} could both be the {split} split; move one away")
    if len(splits) == 1 and len(folders) > 1 and _has_pictures(next(iter(splits.values()))):
        return {}
    return splits


def _has_pictures(folder: Path) -> bool:
    return any(map(pictures.is_picture, _listing(folder)[0]))


def _picture_set(place: Path, folders: dict[str, Path]) -> list[Found]:
    listed = {split: pictures.list_split(folder) for split, folder in folders.items()}
    if not any(paths for paths, _ in listed.values()):
        return []
    in_class_folders = listed.get("train", ([], None))[1] is not None
    tables = {
        split: label_tables.tables_near(folders[split], plain_split(folders[split].name))
        for split, (paths, classes) in listed.items()
        # Loose test images beside class folders count as unlabelled, unless --test-data names them.
        if paths and classes is None and not (in_class_folders and _has_pictures(folders[split]))
    }

    def read(size: int | None) -> tuple[str, dict[str, Raw]]:
        splits = {}
        for split, (paths, classes) in listed.items():
            if not paths:
                raise UsageError(f"{folders[split]}: holds no images")
            raw = splits[split] = pictures.read_pictures(folders[split], paths, size)
            raw.labels = np.array(classes) if classes else None
            if classes and (loose := sum(map(pictures.is_picture, _listing(folders[split])[0]))):
                raw.notes.append(f"not used: {loose:,} beside the class folders")
            label_tables.label(raw, paths, tables.get(split, []))
        return "image folders", splits

    files = [path for paths, _ in listed.values() for path in paths]
    return [Found(place, files + [str(table) for near in tables.values() for table in near], read)]


def _sets_in(folder: Path, depth: int, rejected: list[UsageError]) -> list[Found]:
    """Walks down a folder, and notes why it passed over a file in case nothing better turns up."""
    families = defaultdict(list)
    for member in _members_in(folder):
        if looks_like_data(member.path.name) or member.split:
            # mnist.csv is no part of mnist_train.csv and mnist_test.csv.
            families[member.family, bool(member.split)].append(member)
    sets = [
        _family_set(some) for some in families.values() if any(_holds_data(m.path, rejected) for m in some)
    ]

    folders = _listing(folder)[1]
    if found := _picture_set(folder, _split_folders(folder)):
        return sets + found
    if sum(map(_has_pictures, folders)) >= max(2, len(folders) / 2):
        return sets + _picture_set(folder, {"train": folder})
    taken = {Path(file).parent for found in sets for file in found.files}
    below = [inner for inner in folders if depth and inner not in taken]
    return sets + [found for inner in below for found in _sets_in(inner, depth - 1, rejected)]


def _last_resort(folder: Path) -> list[Found]:
    """Archives count only where nothing is unpacked, and loose pictures only where there is no data."""
    paths = [path for depth in range(MAX_DEPTH + 1) for path in sorted(folder.glob("*/" * depth + "*.*"))]
    visible = [path for path in paths if not any(map(is_hidden, path.relative_to(folder).parts))]
    if packed := [_archive_set(path) for path in visible if path.name.lower().endswith(_ARCHIVES)]:
        return packed
    if plain_split(folder.name) or any(map(_has_pictures, [folder, *_listing(folder)[1]])):
        return _picture_set(folder, {"train": folder})
    return []


def _holds_data(path: Path, rejected: list[UsageError]) -> bool:
    try:
        file_format = format_of(path)
        if file_format == "CSV" and not looks_like_data(path.name) and path.suffix != ".txt":
            return False
        if file_format == "CSV" and not has_rows_of_numbers(path):
            raise UsageError(f"{path}: {NOT_PIXELS}")
        return file_format not in ("zip", "tar", "image")
    except UsageError as error:
        if looks_like_data(path.name) or path.suffix in (".mat", ".parquet"):
            rejected.append(error)
        return False

"""Files that make one data set between them, such as mnist_train.csv and mnist_test.csv.

Their names differ only in the words for split and role. What each holds is then told from its bytes.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from minitrain.data.images.readers import cifar, pictures
from minitrain.data.images.readers.arrays import read_hdf5, read_idx, read_npy, read_npz
from minitrain.data.images.readers.formats import content_of, format_of
from minitrain.data.images.readers.pixel_tables import read_label_column, read_table
from minitrain.data.images.readers.raw import ROLES, Raw
from minitrain.data.split_names import SPLITS, meaning, words
from minitrain.errors import UsageError

_PACKING = {"gz", "gzip", "bz2", "xz", "zip"}
_IDX_WORDS = {"idx", "idx1", "idx2", "idx3", "idx4", "ubyte"}
_DATA_WORDS = {"csv", "tsv", "h5", "hdf5", "hdf", "npz", "npy", "pkl", "pickle", "batch", *_IDX_WORDS}


def plain_words(name: str) -> list[str]:
    """A name's words without what packing, unpacking or downloading it twice adds or changes."""
    return [word for word in words(re.sub(r"\(\d+\)", "", name)) if word not in _PACKING]


def looks_like_data(name: str) -> bool:
    parts = plain_words(name)
    if parts[:2] == ["data", "batch"]:
        return True
    return bool(parts) and (parts[-1] in _DATA_WORDS or all(w in SPLITS or w in ROLES for w in parts))


@dataclass(frozen=True)
class Member:
    path: Path
    family: tuple[str, ...]
    split: str | None
    role: str | None = None
    batch: int = 0  # CIFAR-10 cuts its training set into five.

    @staticmethod
    def of(path: Path) -> "Member":
        parts = plain_words(path.name)
        name = " ".join(parts)
        if numbered := re.fullmatch(r"data batch (\d+)", name):
            return Member(path, ("batch",), "train", batch=int(numbered[1]))
        family = tuple(w for w in parts if w not in SPLITS and w not in ROLES and w not in _IDX_WORDS)
        return Member(path, family, meaning(name, SPLITS), meaning(name, ROLES))


def without_copies(members: list[Member], named: Path | None = None) -> list[Member]:
    """One file for each split and role: the one that the user named, or else the one that is not packed."""
    chosen: dict[tuple[str | None, str | None, int], Member] = {}
    for member in sorted(members, key=lambda m: (m.path != named, len(m.path.name), m.path)):
        kept = chosen.setdefault((member.split, member.role, member.batch), member)
        if kept.path != named and plain_words(kept.path.name) != plain_words(member.path.name):
            raise UsageError(
                f"{kept.path} and {member.path} could be the same part of the data; move one away"
            )
    return sorted(chosen.values(), key=lambda member: (member.batch, member.path))


def read_family(members: list[Member], size: int | None) -> tuple[str, dict[str, Raw]]:
    """The format's name and the splits. Examples of no stated split count as the training set."""
    formats = {member: format_of(member.path) for member in members}
    batches = [member for member in members if member.batch]
    found: list[tuple[str | None, Raw]] = []
    label_files: dict[str | None, tuple[Path, NDArray[Any]]] = {}
    if batches:
        found.append(("train", cifar.read_numbered({member.batch: member.path for member in batches})))
    for member, file_format in formats.items():
        path = member.path
        if member.batch:
            continue
        if file_format in ("IDX", "npy"):
            array = read_idx(path) if file_format == "IDX" else read_npy(content_of(path), path)
            if member.role == "labels":
                label_files[member.split] = path, array
            else:
                found.append((member.split, Raw(str(path), array)))
        elif file_format == "CSV" and member.role == "labels" and _has_partner(member, members):
            label_files[member.split] = path, read_label_column(path)
        elif file_format == "CSV":
            found.append((member.split, read_table(path)))
        elif file_format == "pickle":
            found.append((member.split, cifar.read_batch(path)))
        elif file_format == "image":
            found.append((member.split, pictures.read_pictures(path.parent, [str(path)], size)))
        elif file_format in ("HDF5", "npz"):
            read = read_hdf5 if file_format == "HDF5" else read_npz
            for split, raw in read(path).items():
                if member.role == "labels" and raw.labels is None and _has_partner(member, members):
                    label_files[split or member.split] = path, raw.images
                else:
                    found.append((split or member.split, raw))
        else:
            raise UsageError(f"{path}: an archive where one file of the data set should be; unpack it")

    splits: dict[str, Raw] = {}
    for split, raw in found:
        if (other := splits.setdefault(split or "train", raw)) is not raw:
            raise UsageError(f"{other.origin} and {raw.origin} could both be the {split or 'train'} split")
    for split, (path, labels) in label_files.items():
        owner = splits.get(split or "train")
        if owner is None or owner.labels is not None:
            raise UsageError(f"{path}: holds labels, but no file beside it holds just their images")
        owner.labels, owner.labels_origin = labels, str(path)
    name = formats[members[0]]
    return {"pickle": "CIFAR pickles"}.get(name, name), splits


def _has_partner(labels: Member, members: list[Member]) -> bool:
    return any(member.split == labels.split and member.role != "labels" for member in members)

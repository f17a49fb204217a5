"""What `--data` means for a language model: which files train, which test, and what they hold."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from minitrain.data.folders import lies_inside, listing
from minitrain.data.split_names import HELD_OUT_SPLITS, SPLITS, meaning, plain_split, words
from minitrain.data.text.shakespeare import shakespeare
from minitrain.errors import UsageError

OPTICKS = Path(__file__).with_name("opticks.txt")
NAMES = ("opticks", "shakespeare")
PIECE = 1 << 16  # Characters that are read together.

Kind = Literal["text", "tokens", "JSON rows"]
_KINDS: dict[str, Kind] = {".npy": "tokens", ".bin": "tokens", ".jsonl": "JSON rows", ".ndjson": "JSON rows"}


@dataclass(frozen=True)
class Corpus:
    source: str  # A name, or an absolute path.
    train: list[Path]
    test: list[Path] = field(default_factory=list)
    unused: list[Path] = field(default_factory=list)


def find_corpus(source: str, *, alone: bool = False, without: str | None = None) -> Corpus:
    """Naming the training split brings in the others, unless it is wanted `alone`.

    A folder leaves out the file or folder `without`, its test set, if that lies inside it.
    """
    if source in NAMES:
        return Corpus(source, [OPTICKS if source == "opticks" else shakespeare()])
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if not source or not os.path.exists(path):
        raise UsageError(f"{source!r} is neither a file, a folder nor a text's name ({', '.join(NAMES)})")
    files = list(_files_in(path))
    if not alone and _stated_split(path) == "train":
        for other in _entries(path.parent):
            if (split := _stated_split(other)) in HELD_OUT_SPLITS and _family(other) == _family(path):
                files += [(file, split) for file, _ in _files_in(other)]
    if without and without not in NAMES and lies_inside(without, path):
        files = [pair for pair in files if not pair[0].resolve().is_relative_to(Path(without).resolve())]
        if not files:
            raise UsageError(f"{path} holds nothing to train on besides its test set, {without}")
    if not files:
        raise UsageError(f"{path} is empty: it holds no text")

    def of(wanted: str) -> list[Path]:
        return [file for file, split in files if split == wanted]

    train, test = of("train"), next(filter(None, map(of, HELD_OUT_SPLITS)), [])
    used = {*train, *test}
    return Corpus(str(path), train, test, [file for file, _ in files if file not in used])


def as_version_0_1_read(source: str, without: str | None) -> tuple[Corpus, Kind]:
    """Every file trained, only val.bin beside train.bin tested, and JSON was plain text."""
    corpus = find_corpus(source, alone=True, without=without)
    path = Path(corpus.source)
    if (path / "train.bin").exists():
        return Corpus(corpus.source, [path / "train.bin"], list(path.glob("val.bin"))), "tokens"
    files = sorted(corpus.train + corpus.test + corpus.unused)
    return Corpus(corpus.source, files), "tokens" if _KINDS.get(path.suffix.lower()) == "tokens" else "text"


def kind_of(files: list[Path]) -> Kind:
    """A .json file holds rows, unless it is one of a folder of texts."""
    kinds = {
        _KINDS.get(file.suffix.lower(), "text"): file for file in files if file.suffix.lower() != ".json"
    }
    if len(kinds) > 1:
        (kind, file), (other_kind, other), *_ = kinds.items()
        raise UsageError(
            f"{file} holds {kind} but {other} holds {other_kind}; name what to use with --data and --test-data"
        )
    if "tokens" in kinds and len(files) > 1:
        raise UsageError(
            f"{files[0]} and {files[1]} are in one split, but a split is only one file of tokens; name it with "
            "--data, and a test set with --test-data"
        )
    return next(iter(kinds), "JSON rows")


def pieces_of(files: list[Path]) -> Iterator[str]:
    """Their text, a piece at a time. A byte-order mark is dropped, and Windows' line ends are read as "\\n"."""
    for path in files:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            line = 1
            while piece := file.read(PIECE):
                try:
                    piece.encode()
                except UnicodeEncodeError as error:
                    line += piece.count("\n", 0, error.start)
                    found = f"it has byte 0x{ord(piece[error.start]) & 0xFF:02x} in line {line:,}"
                    raise UsageError(
                        f"{path} is not UTF-8 text: {found}. Unpack it, or save it as UTF-8"
                    ) from error
                if "\0" in piece:
                    raise UsageError(
                        f"{path} is not UTF-8 text: it has zero bytes, as UTF-16 does. Save it as UTF-8"
                    )
                line += piece.count("\n")
                yield piece


def _files_in(path: Path) -> Iterator[tuple[Path, str | None]]:
    """Every file at or under it, in the order of their paths, with its split. None is for an unused one."""
    if not path.is_dir():
        yield path, "train"
        return
    for entry, split in _splits_of(_entries(path)).items():
        for file, inner in _files_in(entry):
            yield file, inner if split == "train" else split


def _entries(folder: Path) -> list[Path]:
    """Its files and subfolders by name, without any link that leads back up."""
    names, folders = listing(folder)
    entries = [folder / name for name in names]
    entries += [inner for inner in folders if not folder.resolve().is_relative_to(inner.resolve())]
    return sorted(entries)


def _splits_of(entries: list[Path]) -> dict[Path, str | None]:
    """A name states a split if it says nothing else, or if another differs from it only in the split.

    Beside a named training set and a test set, the other entries are not used: they are notes, scripts, or the
    whole text that the splits were cut from.
    """
    stated: dict[tuple[str, ...], set[str | None]] = {}
    for entry in entries:
        stated.setdefault(_family(entry), set()).add(_stated_split(entry))
    named = {
        entry: split
        for entry in entries
        if (split := _stated_split(entry))
        if plain_split(entry.stem) or len(stated[_family(entry)] - {None}) > 1
    }
    if tokens := {entry: split for entry, split in named.items() if _KINDS.get(entry.suffix) == "tokens"}:
        named = tokens  # Not the texts that they were made from.
    trains = [entry for entry, split in named.items() if split == "train"]
    is_whole = trains and (len(trains) < len(named) or trains[0].suffix in (*_KINDS, ".json"))
    return {entry: named.get(entry, None if is_whole else "train") for entry in entries}


def _stated_split(path: Path) -> str | None:
    return plain_split(path.name) if path.is_dir() else meaning(path.name, SPLITS)


def _family(path: Path) -> tuple[str, ...]:
    """What the names of one data set's splits and their numbered parts have in common."""
    return tuple(word for word in words(path.name) if word not in SPLITS and not word.isdecimal())

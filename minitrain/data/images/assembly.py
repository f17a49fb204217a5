"""From the splits that a reader found to the arrays that are cached, for training or for prediction."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitrain.data.folders import lies_inside
from minitrain.data.images.cache import CachedSet
from minitrain.data.images.labels import standard_labels
from minitrain.data.images.pixels import STANDARDISED, shape_text, standard_images
from minitrain.data.images.readers.pictures import match_channels, match_depth
from minitrain.data.images.readers.raw import Raw
from minitrain.data.split_names import HELD_OUT_SPLITS
from minitrain.errors import UsageError
from minitrain.randomness import uniform_per_example

HELD_OUT = 0.1


def for_training(kind: str, splits: dict[str, Raw], size: int | None) -> CachedSet:
    train = splits.get("train") or next(iter(splits.values()))
    if "train" not in splits and len(splits) > 1:
        raise UsageError(f"{train.origin}: there is no training set beside it")
    _require_labels(train)
    used, notes = [train], []
    if "train" not in splits:
        notes.append(f"no training set, so {_short(train)} is used")
    for name in HELD_OUT_SPLITS:
        if (raw := splits.get(name)) is None or raw is train:
            continue
        if raw.labels is None and kind.startswith("IDX"):  # These come in pairs, so a file has gone missing.
            raise UsageError(f"{raw.origin}: its labels file is missing")
        if raw.labels is None:
            notes.append(raw.why_unlabelled or f"{_short(raw)} has no labels")
        elif len(used) == 2:
            notes.append(f"{_short(raw)} is not used")
        else:
            used.append(raw)
            notes += [f"testing on {_short(raw)}"] if name == "validation" or kind.startswith("CSV") else []

    match_channels(list(splits.values()))
    bits = match_depth(used, None)
    notes = [note for raw in used for note in raw.notes] + notes
    images = standard_images(used, size, notes)
    labels, class_names = standard_labels(used, notes)
    if len(class_names) < 2:
        raise UsageError(
            f"{train.origin}: all examples are of the class {class_names[0]!r}; training needs two"
        )
    if len(used) == 1:
        held = _hold_out(labels[0], train.origin)
        images, labels = [images[0][~held], images[0][held]], [labels[0][~held], labels[0][held]]
        notes.append(f"no test set, so {held.sum():,} examples ({held.mean():.0%}) are held out")
    if unseen := len(class_names) - len(np.unique(labels[0])):
        notes.append(f"no training example in {unseen:,} of the classes")

    arrays = dict(
        zip(("train_images", "test_images", "train_labels", "test_labels"), images + labels, strict=True)
    )
    summary = (
        f"{kind}, {len(labels[0]):,} training and {len(labels[1]):,} test images of {shape_text(images[0])}, "
        f"{len(class_names):,} classes"
    )
    facts = {
        "class_names": class_names,
        "fingerprint": _fingerprint(arrays),
        "summary": _line(summary, notes),
        "bits": bits,
        "standardised": STANDARDISED in notes,
    }
    return CachedSet(arrays, facts)


def for_prediction(kind: str, splits: dict[str, Raw], size: int | None, bits: int | None) -> CachedSet:
    raw = next(splits[name] for name in (*HELD_OUT_SPLITS, "train") if name in splits)
    # The training set, where there is one, settles the scale, the axes and the numbering of classes.
    used = [splits["train"], raw] if splits.get("train", raw) is not raw else [raw]
    match_channels(list(splits.values()))
    match_depth(used, bits)
    notes = list(raw.notes)
    arrays = {"images": standard_images(used, size, notes)[-1]}
    class_names = None
    if raw.labels is not None:
        labels, class_names = standard_labels([split for split in used if split.labels is not None], notes)
        arrays["labels"] = labels[-1]
    summary = f"{kind}, {len(raw.images):,} {'unlabelled ' if raw.labels is None else ''}images"
    summary += f" of {shape_text(arrays['images'])}" + (f" from {_short(raw)}" if len(splits) > 1 else "")
    return CachedSet(
        arrays, {"class_names": class_names, "names": raw.names, "summary": _line(summary, notes)}
    )


def with_test_set(splits: dict[str, Raw], others: dict[str, Raw]) -> dict[str, Raw]:
    """The training set of `splits`, and the test set among the `others` that the user named."""
    tests = [others[name] for name in HELD_OUT_SPLITS if name in others] or [others["train"]]
    test = next((raw for raw in tests if raw.labels is not None), tests[0])
    _require_labels(test)
    test.notes.append(f"testing on {_short(test)}")
    train = splits.get("train") or next(iter(splits.values()))
    if train.names and test.names and lies_inside(test.origin, train.origin):
        raise UsageError(f"{test.origin} lies inside {train.origin}, so it would be trained on; move it out")
    return {"train": train, "test": test}


def _require_labels(raw: Raw) -> None:
    if raw.labels is None:
        places = "a column, an array, a file beside it, one folder per class, or a table of image files"
        raise UsageError(raw.why_unlabelled or f"{raw.origin}: has no labels, which may be {places}")


def _hold_out(labels: NDArray[np.int64], origin: str) -> NDArray[np.bool_]:
    """A tenth of each class, the same whatever the seed. Taking the last rows would fail on sorted data."""
    order = np.lexsort((uniform_per_example(np.arange(len(labels)), 1, "hold out")[:, 0], labels))
    counts = np.bincount(labels)
    if counts.max() < 2:
        raise UsageError(f"{origin}: too few examples to hold any out: no class has more than one")
    quota = np.where(counts > 1, np.maximum(1, np.rint(counts * HELD_OUT)), 0)
    place_in_class = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    held = np.zeros(len(labels), bool)
    held[order] = place_in_class < quota[labels[order]]
    return held


def _fingerprint(arrays: dict[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(f"{name} {array.dtype.name} {array.shape}\n".encode())
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return digest.hexdigest()


def _short(raw: Raw) -> str:
    return Path(raw.origin).name


def _line(summary: str, notes: list[str]) -> str:
    return "; ".join([summary, *dict.fromkeys(notes)])

"""`torchvision:CLASS`: copy one of torchvision's classification data sets into the cache."""

import inspect
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from minitrain.data.folders import cache_folder, data_folders, files_under
from minitrain.data.images.discovery import Found
from minitrain.data.images.readers.pictures import Picture, gather, picture_pixels
from minitrain.data.images.readers.raw import Raw
from minitrain.errors import UsageError, import_extra


def locate(class_name: str) -> Found:
    """Only the class knows which files it reads, so the cache watches all of the data folder."""
    root = data_folders()[0]
    files = files_under(root, (cache_folder().resolve(),)) if root.is_dir() else []
    return Found(root, files, lambda size: ("torchvision", _read(class_name, root, size)))


def _read(class_name: str, root: Path, size: int | None) -> dict[str, Raw]:
    source = f"torchvision:{class_name}"
    datasets = import_extra("torchvision.datasets", f"--data {source}")
    dataset_class = getattr(datasets, class_name, None)
    if not inspect.isclass(dataset_class):
        raise UsageError(f"{source}: torchvision.datasets has no such class (upper and lower case matter)")
    parameters = inspect.signature(dataset_class).parameters
    options: dict[str, dict[str, Any]] = {"train": {}}
    if "train" in parameters:
        options = {"train": {"train": True}, "test": {"train": False}}
    elif "split" in parameters:
        options = {"train": {"split": "train"}, "test": {"split": "test"}}
    splits = {}
    for split, arguments in options.items():
        try:
            with redirect_stdout(sys.stderr):
                dataset = _open(dataset_class, root, arguments, "download" in parameters)
                splits[split] = _copy(dataset, f"{source} ({split})", size)
        except (UsageError, MemoryError):
            raise
        except Exception as error:  # Each class fails in a way of its own.
            raise UsageError(
                f"{source}: {type(error).__name__}: {' '.join(str(error).split())}; "
                "a class that needs more arguments can be built in Python and handed to the Trainer"
            ) from error
    return splits


def _open(dataset_class: Any, root: Path, arguments: dict[str, Any], can_download: bool) -> Any:
    try:
        return dataset_class(str(root), **arguments)
    except (RuntimeError, FileNotFoundError):
        if not can_download:
            raise
        return dataset_class(str(root), download=True, **arguments)


def _copy(dataset: Any, origin: str, size: int | None) -> Raw:
    if not len(dataset) or not hasattr(dataset[0][0], "getbands"):
        raise UsageError(f"{origin}: does not hold pairs of an image and a class")
    labels = []

    def picture(index: int) -> Picture:
        image, label = dataset[index]
        labels.append(label)
        return picture_pixels(image)

    raw = gather(origin, [f"{origin}, image {index}" for index in range(len(dataset))], picture, size)
    raw.labels = np.array(labels)
    raw.class_names = [str(name) for name in getattr(dataset, "classes", None) or []]
    return raw

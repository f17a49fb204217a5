"""What `--data` means: a name or a path, read once and then mapped from the cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from minitrain import validation
from minitrain.data.dataset import Data, Dataset, Inputs
from minitrain.data.images import from_torchvision
from minitrain.data.images.assembly import for_prediction, for_training, with_test_set
from minitrain.data.images.cache import CachedSet, cached
from minitrain.data.images.discovery import Found, discover
from minitrain.data.images.fake import fake_splits
from minitrain.data.images.families import Member
from minitrain.data.images.limits import require_memory
from minitrain.data.images.named_sets import PUBLISHED, fetch, find
from minitrain.errors import UsageError, printable

SAMPLE = Path(__file__).with_name("mnist-sample.h5")
NAMES = (*PUBLISHED, "mnist-sample", "fake")

Source = str | os.PathLike[str]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:  # Under a limit that the checks cannot see, such as ulimit -v.
        raise UsageError("the data set is too large for memory") from error
    except OSError as error:
        raise UsageError(
            f"{error.filename or 'the data'}: cannot be read: {error.strerror or error}"
        ) from error


@_explained()
def load(
    source: Source | None = None, *, test_data: Source | None = None, image_size: int | None = None
) -> Data:
    """Load a named set, downloading it if need be, or a file or folder. Many processes may call it at once.

    None means MNIST if it is on disk and otherwise the bundled sample, and never touches the network.
    `test_data` takes the place of the source's own test set, and `image_size` resizes all images to a square.
    """
    is_cifar_batch = Member.of(Path(source or "")).batch  # One of them means all five.
    alone = test_data is not None and not is_cifar_batch
    name, title, found = _locate(source, alone)
    test_name, _, test = (None, "", None) if test_data is None else _locate(test_data, alone=True)

    def build() -> CachedSet:
        kind, splits = found.read(size)
        return for_training(kind, with_test_set(splits, test.read(size)[1]) if test else splits, size)

    size, files = _checked(image_size), found.files + (test.files if test else [])
    arrays, facts = cached(f"training {title} {found.place} {test_name} {size}", files, build)
    advice = "; for all of MNIST run: minitrain data fetch mnist" * (source is None and name != "mnist")
    return Data(
        train=Dataset(arrays["train_images"], arrays["train_labels"]),
        test=Dataset(arrays["test_images"], arrays["test_labels"]),
        class_names=tuple(facts["class_names"]),
        fingerprint=facts["fingerprint"],
        description=printable(f"{title}: {facts['summary']}{advice}"),
        source=name,
        test_source=test_name,
        bits=facts["bits"],
        standardised=facts["standardised"],
    )


@_explained()
def load_inputs(
    source: Source | None = None, *, image_size: int | None = None, bits: int | None = None
) -> Inputs:
    """The examples to predict: the source's test split, or else all of it in file order.

    The file or folder of one split, such as train.csv, means that split. Labels are optional.
    With the training set's `bits`, a dark 16-bit image is scaled as that was.
    """
    size, (_, title, found) = _checked(image_size), _locate(source, alone=True)
    key = f"prediction {title} {found.place} {size} {bits}"
    arrays, facts = cached(key, found.files, lambda: for_prediction(*found.read(size), size, bits))
    return Inputs(
        images=arrays["images"],
        labels=arrays.get("labels"),
        names=tuple(facts["names"]) if facts["names"] else None,
        class_names=tuple(facts["class_names"]) if facts["class_names"] else None,
        description=printable(f"{title}: {facts['summary']}"),
    )


def _checked(size: int | None) -> int | None:
    if size is not None:
        size = validation.whole_number("--image-size", size, least=1)
        require_memory(4 * size * size, f"--image-size {size}")
    return size


def _locate(source: Source | None, alone: bool) -> tuple[str, str, Found]:
    """What to record as the source, what to call it, and the data set."""
    if source is None:
        source = "mnist" if find("mnist") else "mnist-sample"
    if source == "mnist-sample":
        return "mnist-sample", "mnist-sample (bundled)", discover(SAMPLE)
    if source == "fake":
        return "fake", "fake", Found(Path("fake"), [], lambda _: fake_splits())
    if isinstance(source, str) and source in PUBLISHED:
        place, found = find(source) or fetch(source)
        return source, f"{source} ({place})", found
    if isinstance(source, str) and source.startswith("torchvision:"):
        return source, source, from_torchvision.locate(source.partition(":")[2])
    path = os.path.abspath(os.path.expanduser(source))
    if not source or not os.path.exists(path):
        raise UsageError(
            f"{os.fspath(source)!r} is neither a file, a folder nor a data set's name "
            f"({', '.join(NAMES)}, torchvision:CLASS)"
        )
    return path, path, discover(Path(path), alone=alone)

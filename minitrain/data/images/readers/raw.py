"""What a reader returns, and the words by which names tell one split or role from another."""

import re
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
}
ROLES = {
    **dict.fromkeys(["x", "image", "images", "imgs", "features", "inputs"], "images"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets"], "labels"),
}


@dataclass
class Raw:
    """One split as it was stored: any type, scale and axis order."""

    origin: str  # The file, for messages.
    images: NDArray[Any]
    labels: NDArray[Any] | None = None
    labels_origin: str | None = None  # If that is another file.
    shaped: bool = False  # The format says that the axes are (n, H, W, C).
    deep: NDArray[Any] | None = None  # For image files: which of them have 16 bits a value.
    scaled: bool = False  # The pixels are known to be on the scale of 0 to 255, however dark they are.
    why_unlabelled: str = ""
    names: list[str] | None = None
    class_names: list[str] | None = None
    notes: list[str] = field(default_factory=list)  # What was detected, for the description.


def words(name: str) -> list[str]:
    """`mnistTrain-images.idx3` gives mnist, train, images, idx3."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[XY]\b)", " ", name).lower())


def meaning(name: str, vocabulary: dict[str, str]) -> str | None:
    """The split or role that a name states. The last word counts: `test_run_train.csv` is for training."""
    return next((vocabulary[word] for word in reversed(words(name)) if word in vocabulary), None)

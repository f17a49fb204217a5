"""What a reader returns, and the words by which names tell images from labels."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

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
    deep: NDArray[Any] | None = None  # For image files: which of them have 16 bits per value.
    scaled: bool = False  # The pixels are known to be on the scale of 0 to 255, however dark they are.
    why_unlabelled: str = ""
    names: list[str] | None = None
    class_names: list[str] | None = None
    notes: list[str] = field(default_factory=list)  # What was detected, for the description.

"""The words by which a file's or a folder's name says which split it holds, for images and text alike."""

import re

from minitrain.files import PARTIAL

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
}
HELD_OUT_SPLITS = ("test", "validation")  # The first of these that is there becomes the test set.


def words(name: str) -> list[str]:
    """`mnistTrain-images.idx3` gives mnist, train, images, idx3."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[XY]\b)", " ", name).lower())


def meaning(name: str, vocabulary: dict[str, str]) -> str | None:
    """The split or role that a name states. The last word counts: `test_run_train.csv` is for training."""
    return next((vocabulary[word] for word in reversed(words(name)) if word in vocabulary), None)


def plain_split(name: str) -> str | None:
    """For a name that says nothing else: `Test`, `training_set` and `val-images`, but not `freight train`."""
    parts = [word for word in words(name) if word not in ("set", "data", "images", "seg")]
    return SPLITS.get(parts[0]) if len(parts) == 1 else None


def is_hidden(name: str) -> bool:
    """Whether an operating system or a tool, not the user, made this file or folder."""
    if name.endswith(PARTIAL):
        return True
    return (name != ".." and name.startswith((".", "~$"))) or name in ("__MACOSX", "__pycache__", "@eaDir")

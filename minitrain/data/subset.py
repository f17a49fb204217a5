"""Which examples `--train-samples` and `--test-samples` keep."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def across_classes(labels: ArrayLike, count: int) -> NDArray[np.int64] | None:
    """The places of `count` examples, or None if the first `count` will do.

    They will not if the set is stored class by class. Then each class gives its first examples: one, as far as
    `count` allows, and more in proportion to its size.
    """
    labels = np.asarray(labels)
    if labels.ndim == 2 and np.isin(labels[:64], (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or labels.dtype.hasobject or count >= len(labels):
        return None
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    changes = np.count_nonzero(np.diff(classes))
    changes_if_shuffled = len(labels) - (sizes**2).sum() / len(labels)
    if len(sizes) == 1 or changes > changes_if_shuffled / 2:
        return None
    by_class = np.argsort(classes, kind="stable")
    share_before = np.empty(len(labels))  # Of its class, the share that comes before each example.
    share_before[by_class] = np.concatenate([np.arange(size) / size for size in sizes])
    return np.sort(np.argsort(share_before, kind="stable")[:count])

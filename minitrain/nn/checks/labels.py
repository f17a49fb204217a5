"""A guard for the losses: NumPy would read label −1 as the last class, and broadcast a column of labels."""

import numpy as np

from minitrain.errors import UsageError
from minitrain.nn.arrays import Array


def require_outputs(outputs: Array | None) -> None:
    if outputs is None:
        raise UsageError(
            "the loss got None for outputs, which is what an Engine's forward gives on a pipeline's earlier stages, "
            "and for an x of None. Skip the loss there, and hand None to backward"
        )


def class_labels(labels: Array, outputs: Array) -> Array:
    """`labels` as integers (N,), if each names one of the classes of `outputs` (N, classes)."""
    labels = np.asarray(labels)
    require_outputs(outputs)
    if np.ndim(outputs) != 2:
        advice = "; for sequences use token_cross_entropy" * (np.ndim(outputs) == 3)
        raise UsageError(
            f"this loss takes outputs of shape (examples, classes), not {np.shape(outputs)}{advice}"
        )
    count, classes = outputs.shape
    wanted = f"labels must be integers from 0 to {classes - 1}, as the model has {classes} outputs"
    if labels.shape != (count,):
        advice = "; for one-hot labels, pass labels.argmax(axis=1)" * (labels.shape == outputs.shape)
        raise UsageError(f"{wanted}, one per example: shape {(count,)}, not {labels.shape}{advice}")
    if count == 0 or labels.dtype.kind == "b":
        labels = labels.astype(np.intp)
    if labels.dtype.kind not in "iu":
        raise UsageError(f"{wanted}, not {labels.dtype} values such as {labels[:1].tolist()[0]!r}")
    if outside := [label for label in labels.tolist() if not 0 <= label < classes]:  # Quicker than NumPy's.
        raise UsageError(f"label {outside[0]} is out of range: {wanted}")
    return labels

"""What each name of a precision stores and computes in."""

import numpy as np

from minitrain.meter.formulas import STORAGE_BYTES
from minitrain.nn.arrays import Array, DType
from minitrain.nn.kernels.half import narrow


def storage_dtype(precision: str) -> DType:
    """Of parameters, gradients and activations."""
    if precision == "bf16":
        import ml_dtypes

        bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(f"f{STORAGE_BYTES[precision]}")


def master_dtype(precision: str) -> DType:
    """Of arithmetic, master weights and optimiser state."""
    return np.dtype(np.float64 if precision == "fp64" else np.float32)


def as_input(x: Array, master: DType, storage: DType) -> Array:
    """Integers stay integers, since they may be tokens. Bytes and unsigned images are pixels, and become floats."""
    if x.dtype.kind == "i":
        return x
    if x.dtype.kind == "u" and x.dtype.itemsize > 1 and x.ndim < 4:
        return x.astype(np.int64)
    return x if x.dtype == storage else narrow(x.astype(master, copy=False), storage)

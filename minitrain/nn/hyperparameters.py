"""The hyperparameters of layers and optimisers: as Python's numbers, and as text."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import numpy as np

Scalar = bool | int | float | str | None
Value = TypeVar("Value")


def plain(value: Value) -> Value:
    """A NumPy scalar as Python's. Times a float32 array, np.float64(0.9) gives float64, and 0.9 gives float32."""
    if type(value) is tuple:
        return cast(Value, tuple(plain(item) for item in cast(Any, value)))
    return cast(Value, value.item()) if isinstance(value, np.number | np.bool_) else value


def is_built_in(value: object) -> bool:
    """Whether a layer or an optimiser is one of minitrain's, and not of a user's own class."""
    return type(value).__module__.startswith("minitrain.")


def public_settings(owner: object) -> dict[str, Any]:
    """The public attributes that are scalars, or tuples of them."""
    public = {name: plain(value) for name, value in vars(owner).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if _is_setting(value)}


def _is_setting(value: object) -> bool:
    return all(map(_is_setting, value)) if type(value) is tuple else isinstance(value, Scalar)


def as_call(name: str, arguments: Mapping[str, str]) -> str:
    """As in `SGD(momentum=0.9, nesterov=False)`."""
    return f"{name}({', '.join(f'{key}={text}' for key, text in arguments.items())})"

"""The two kinds of state a layer can have: parameters, which are learned, and running averages."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from minitrain.errors import UsageError, warn
from minitrain.nn.arrays import Array
from minitrain.nn.hyperparameters import plain
from minitrain.nn.init import Initializer
from minitrain.randomness import generator


class Tensor:
    """What both kinds share: values that are put in `data` before an Engine is made are where training starts."""

    data: Array
    name = ""
    frozen = False
    trained = False  # Whether an Engine holds values for it that a new Engine would not start from.
    _not_a_start: Array | None = None

    @property
    def start(self) -> Array | None:
        data: Array | None = vars(self).get("data")
        return None if data is self._not_a_start else data

    def ignore_data(self) -> None:
        """Note that the present `data` is not the user's choice of a start: it is an Engine's, say."""
        self._not_a_start = vars(self).get("data")


class Parameter(Tensor):
    """A weight tensor, declared by shape and initialiser.

    It holds no memory of its own. `data` and `grad` are attached by `Layer.initialize` or, in training,
    are views of a flat buffer that ZeRO attaches and takes away again. So read them afresh in every
    forward and backward. A frozen parameter is never updated, and nobody reads its `grad`. `decay=False`
    exempts it from weight decay.
    PyTorch's tensor is `data.transpose(torch_axes)`; without `torch_axes` it is taken to be the same.
    """

    grad: Array

    def __init__(
        self,
        shape: Sequence[int],
        init: Initializer,
        *,
        frozen: bool = False,
        decay: bool = True,
        torch_axes: Sequence[int] | None = None,
    ) -> None:
        self.shape = tuple(int(length) for length in shape)
        if any(length < 1 for length in self.shape):
            raise ValueError(f"a parameter's lengths must be positive, not {self.shape}")
        self.torch_axes = None if torch_axes is None else tuple(int(axis) for axis in torch_axes)
        if self.torch_axes is not None and sorted(self.torch_axes) != list(range(len(self.shape))):
            raise ValueError(f"torch_axes must name each axis of {self.shape} once, not {self.torch_axes}")
        self.size = math.prod(self.shape)
        self.init = init
        self.frozen = frozen
        self.decay = decay
        self._has_warned = False

    def __repr__(self) -> str:
        return f"Parameter({self.shape}, name={self.name!r}, frozen={self.frozen}, decay={self.decay})"

    def initial_value(self, seed: int) -> Array:
        """Depends on the seed and the name alone, so any rank can create any parameter at any time."""
        values = self.init(generator(seed, self.name), self.shape)
        if values is None:
            raise UsageError(f"the initialiser of {self.name} returned nothing")
        mismatch = f"the initialiser of {self.name} returned shape {np.shape(values)}, not {self.shape}"
        try:
            filled = np.broadcast_to(values, self.shape)
        except ValueError:
            raise UsageError(mismatch) from None
        if np.shape(values) not in ((), self.shape) and not self._has_warned:
            self._has_warned = True
            warn(f"{mismatch}; its values are repeated to fill the parameter")
        return filled


class RunningAverage(Tensor):
    """A buffer that follows a statistic of the batches, such as BatchNorm's mean.

    A layer's backward leaves the micro-batch's value in `observed`. The engine averages that over the
    step's micro-batches and calls `update` once, if the step succeeds and the buffer is not frozen.
    """

    def __init__(self, size: int, initial: float, *, momentum: float, debias: bool) -> None:
        self.shape = (size,)
        self.initial = initial
        self.momentum = plain(momentum)
        self.debias = debias
        self.data = np.full(size, initial)
        self.observations: deque[Array] = deque(maxlen=2)  # Enough to tell one use of the layer from several.

    def restart(self, dtype: DTypeLike) -> None:
        """A new array in `dtype`, with the user's values if there are any, and otherwise the initial one."""
        if self.start is not None:
            self.data = np.array(self.start, dtype)
        else:
            self.data = np.full(self.data.shape, self.initial, dtype)
            self.ignore_data()

    @property
    def observed(self) -> Array:
        return self.observations[-1] if self.observations else np.full(self.data.shape, self.initial)

    @observed.setter
    def observed(self, value: Array) -> None:
        self.observations.append(value)

    def update(self, value: Array, count: int) -> None:
        """a ← a + r·(value − a) with r = 1 − momentum; `count` numbers the updates from 1.

        A debiased average runs h ← m·h + (1−m)·value from zero and is read as h / (1 − mᵗ). Storing that
        quotient itself gives the same rule with r = (1 − m) / (1 − mᵗ).
        """
        rate = 1 - self.momentum
        if self.debias:
            rate /= 1 - self.momentum**count
        self.data += rate * (value - self.data)

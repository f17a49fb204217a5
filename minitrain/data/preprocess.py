"""From stored pixels to a model's input, a whole batch at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike, NDArray

from minitrain.errors import UsageError
from minitrain.randomness import uniform_per_example


@dataclass(frozen=True)
class Preprocess:
    """y = (x / scale − mean) / std for x (n, H, W, C), with a mean and a std for each channel.

    In training x is first padded with `pad` black pixels, cropped back to H × W at a random place and,
    with `flip`, mirrored half of the time. The draws depend on the seed, the step and the example alone.
    """

    scale: float = 255.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    pad: int = 0
    flip: bool = False

    def __post_init__(self) -> None:
        if not (self.scale > 0 and self.pad >= 0 and len(self.mean) and min(self.std, default=0) > 0):
            raise UsageError(f"{self} needs a mean, a positive scale and std, and a pad of 0 or more")

    def __call__(
        self,
        images: NDArray[Any],
        dtype: DTypeLike,
        *,
        training: bool,
        seed: int,
        step: int,
        indices: NDArray[np.int64],
    ) -> NDArray[Any]:
        if training and (self.pad or self.flip):
            images = self._augment(images, uniform_per_example(indices, 3, seed, "augment", step))
        x = images.astype(dtype, order="C")
        x /= self.scale
        if any(self.mean) or any(std != 1 for std in self.std):
            x -= _along_a_row(self.mean, x)
            x /= _along_a_row(self.std, x)
        return x

    def _augment(self, images: NDArray[Any], draws: NDArray[np.float64]) -> NDArray[Any]:
        n, height, width, channels = images.shape
        pad = self.pad
        padded = np.zeros((n, height + 2 * pad, width + 2 * pad, channels), images.dtype)
        padded[:, pad : pad + height, pad : pad + width] = images
        top, left = (draws[:, :2] * (2 * pad + 1)).astype(np.intp).T
        # A view of every possible crop, (n, 2·pad + 1, 2·pad + 1, 1, H, W, C); each example picks one.
        windows = sliding_window_view(padded, (height, width, channels), axis=(1, 2, 3))  # type: ignore[call-overload, unused-ignore]
        crops: NDArray[Any] = windows[np.arange(n), top, left, 0]
        if self.flip:
            mirrored = draws[:, 2] < 0.5
            crops[mirrored] = crops[mirrored, :, ::-1]
        return crops


def _along_a_row(values: tuple[float, ...], x: NDArray[Any]) -> NDArray[Any]:
    """One value per channel, repeated to (W, C): NumPy is slow when its inner loop is only C long."""
    if len(values) == 1 or len(values) != x.shape[-1]:  # Say, a recipe for colour on grey images.
        return np.asarray(sum(values) / len(values), x.dtype)
    return np.tile(np.asarray(values, x.dtype), (*x.shape[2:-1], 1))

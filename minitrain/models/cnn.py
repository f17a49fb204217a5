"""Two small convolutional networks for MNIST."""

from collections.abc import Sequence
from typing import Any

from minitrain import nn
from minitrain.errors import UsageError


def _require_size(shape: Sequence[int], least: int) -> None:
    if min(shape[:2]) < least:
        raise UsageError(f"this model needs images of at least {least}×{least}, not {shape[0]}×{shape[1]}")


def flax_cnn(shape: Sequence[int], classes: int, *, dropout: float = 0.0) -> nn.Sequential:
    """The CNN of RedCoast's MNIST example, with Flax's initialisers."""
    _require_size(shape, 4)
    height, width, channels = shape
    features = (height // 4) * (width // 4) * 64

    def start(fan_in: int) -> dict[str, Any]:
        weights = nn.init.truncated_normal(fan_in**-0.5, rescale=True)
        return {"weight_init": weights, "bias_init": nn.init.constant(0)}

    return nn.Sequential(
        conv1=nn.Conv2d(channels, 32, 3, padding="SAME", **start(9 * channels)),
        relu1=nn.ReLU(),
        pool1=nn.AvgPool2d(2),
        conv2=nn.Conv2d(32, 64, 3, padding="SAME", **start(9 * 32)),
        relu2=nn.ReLU(),
        pool2=nn.AvgPool2d(2),
        flatten=nn.Flatten(),
        fc1=nn.Linear(features, 256, **start(features)),
        relu3=nn.ReLU(),
        dropout=nn.Dropout(dropout),
        fc2=nn.Linear(256, classes, **start(256)),
    )


def xla_convnet(
    shape: Sequence[int], classes: int, *, dropout: float = 0.0, unbiased: bool = False
) -> nn.Sequential:
    """The network of torch-xla's MNIST test. It ends in log-softmax, so its loss is `nn.nll`.

    BatchNorm tracks the biased variance on an XLA device, and the `unbiased` one in plain PyTorch.
    """
    _require_size(shape, 16)
    height, width, channels = shape
    rows, columns = (((length - 4) // 2 - 4) // 2 for length in (height, width))
    return nn.Sequential(
        conv1=nn.Conv2d(channels, 10, 5),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(),
        bn1=nn.BatchNorm(10, unbiased=unbiased),
        conv2=nn.Conv2d(10, 20, 5),
        pool2=nn.MaxPool2d(2),
        relu2=nn.ReLU(),
        bn2=nn.BatchNorm(20, unbiased=unbiased),
        flatten=nn.Flatten(),
        fc1=nn.Linear(rows * columns * 20, 50),
        relu3=nn.ReLU(),
        dropout=nn.Dropout(dropout),
        fc2=nn.Linear(50, classes),
        log_softmax=nn.LogSoftmax(),
    )

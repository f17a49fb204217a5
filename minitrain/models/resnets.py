"""The CIFAR ResNets of He et al. (2015)."""

from collections.abc import Sequence
from typing import Literal

from minitrain import nn
from minitrain.errors import UsageError


def resnet(
    shape: Sequence[int],
    classes: int,
    *,
    depth: int = 20,
    style: Literal["mlx", "haiku"] = "mlx",
    dropout: float = 0.0,
) -> nn.Sequential:
    """Three groups of (depth − 2)/6 blocks, with 16, 32 and 64 channels.

    `style` picks a framework's conventions for padding, initial weights and running statistics.
    """
    if depth < 8 or depth % 6 != 2:
        raise UsageError(f"a ResNet's depth is 6n + 2, such as 20, 32, 44, 56, 110 or 1202, not {depth}")
    if style not in ("mlx", "haiku"):
        raise UsageError(f"a ResNet's style is mlx or haiku, not {style!r}")
    haiku = style == "haiku"

    def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Layer:
        start = nn.init.truncated_normal((9 * inputs) ** -0.5) if haiku else None
        padding: str | int = "SAME" if haiku else 1
        return nn.Conv2d(inputs, outputs, 3, stride=stride, padding=padding, bias=False, weight_init=start)

    def norm(channels: int) -> nn.Layer:
        return nn.BatchNorm(channels, unbiased=not haiku, debias=haiku)

    def block(inputs: int, outputs: int) -> nn.Layer:
        widens = outputs != inputs
        branch = nn.Sequential(
            conv1=conv(inputs, outputs, stride=2 if widens else 1),
            bn1=norm(outputs),
            relu=nn.ReLU(),
            conv2=conv(outputs, outputs),
            bn2=norm(outputs),
        )
        return nn.Residual(branch, nn.Shortcut(2, outputs // 4) if widens else None)

    layers: dict[str, nn.Layer] = {"conv": conv(shape[2], 16), "bn": norm(16), "relu": nn.ReLU()}
    widths = [channels for channels in (16, 32, 64) for _ in range(depth // 6)]
    for number, (inputs, outputs) in enumerate(zip([16, *widths], widths, strict=False), start=1):
        layers[f"block{number}"] = block(inputs, outputs)
        layers[f"relu{number}"] = nn.ReLU()
    last = nn.init.constant(0) if haiku else None
    return nn.Sequential(
        **layers,
        pool=nn.GlobalAvgPool(),
        dropout=nn.Dropout(dropout),
        fc=nn.Linear(64, classes, weight_init=last, bias_init=last),
    )

"""The multilayer perceptron."""

import math
from collections.abc import Sequence

from minitrain import nn


def mlp(
    shape: Sequence[int], classes: int, *, hidden: Sequence[int] = (256,), dropout: float = 0.0
) -> nn.Sequential:
    """Linear layers with ReLU between them. Weights are N(0,1)/√in and biases N(0,1)/√out."""
    widths = [math.prod(shape), *hidden, classes]
    layers: dict[str, nn.Layer] = {"flatten": nn.Flatten()}
    for number in range(1, len(widths)):
        inputs, outputs = widths[number - 1], widths[number]
        layers[f"fc{number}"] = nn.Linear(
            inputs, outputs, weight_init=nn.init.normal(inputs**-0.5), bias_init=nn.init.normal(outputs**-0.5)
        )
        if number <= len(hidden):
            layers[f"relu{number}"] = nn.ReLU()
            layers[f"dropout{number}"] = nn.Dropout(dropout)
    return nn.Sequential(**layers)

"""What passes between a model's last layer and the loss."""

import numpy as np

from minitrain import nn
from minitrain.nn.arrays import Array
from minitrain.parallel.vocabulary import SplitLogits, SplitUnembedding


class Head:
    """Split logits are gathered, unless they may stay split."""

    def __init__(self, layer: nn.Layer, stay_split: bool) -> None:
        self.weight = layer.weight if isinstance(layer, SplitUnembedding) else None
        self.stay_split = stay_split
        self.may_cache_y = not isinstance(layer, nn.Linear | nn.Unembedding)

    def outputs(self, y: Array) -> Array | SplitLogits:
        if self.weight is None:
            return y.copy(order="K") if self.may_cache_y else y  # A loss may work in place.
        return SplitLogits(y, self.weight) if self.stay_split else np.asarray(SplitLogits(y, self.weight))

    def dy(self, doutputs: Array | SplitLogits) -> Array:
        if isinstance(doutputs, SplitLogits):
            return doutputs.share
        if self.weight is None:
            return np.asarray(doutputs)
        return self.weight.slicing.own(
            np.pad(doutputs, [(0, 0)] * (doutputs.ndim - 1) + [(0, self.weight.padding)])
        )

"""What passes between a model's last layer and the loss."""

from typing import Any

import numpy as np

from minitrain import nn
from minitrain.engine.micro_batch import Pass
from minitrain.engine.split_window import BlockLogits
from minitrain.nn.arrays import Array
from minitrain.nn.kernels.half import widen
from minitrain.parallel.vocabulary import SplitLogits, SplitUnembedding


class ModelOutputs:
    """The loss gets them at master precision. Split logits are gathered, unless they may `stay_split`."""

    def __init__(self, last_layer: nn.Layer, stay_split: bool, idle_ranks_work: bool) -> None:
        self._idle_ranks_work = idle_ranks_work
        self._split_weight = last_layer.weight if isinstance(last_layer, SplitUnembedding) else None
        self._stay_split = stay_split
        self._may_cache_y = not isinstance(last_layer, nn.Linear | nn.Unembedding)

    def for_loss(self, y: Array | None, of: Pass) -> Any:
        if y is None:
            return None
        if self._idle_ranks_work and not of.examples:
            of.idle_dy = np.zeros_like(y)
        outputs: Any = widen(y)[: None if of.examples else 0]
        if window := of.context.ring:
            outputs = BlockLogits([self._share(block) for block in window.blocks_of(outputs)], window)
        else:
            outputs = self._share(outputs)
        if not self._stay_split:
            outputs = np.asarray(outputs)
        of.output_shape = outputs.shape
        return outputs

    def from_loss(self, doutputs: Any, of: Pass) -> Array:
        """This rank's part of the outputs' gradient."""
        if isinstance(doutputs, BlockLogits):
            return np.concatenate([self._own_vocabulary(block) for block in doutputs.blocks], axis=1)
        window = of.context.ring
        return self._own_vocabulary(window.own_tokens(np.asarray(doutputs)) if window else doutputs)

    def _share(self, y: Array) -> Array | SplitLogits:
        if self._split_weight is not None:
            return SplitLogits(y, self._split_weight)
        return y.copy(order="K") if self._may_cache_y else y  # A loss may work in place.

    def _own_vocabulary(self, doutputs: Array | SplitLogits) -> Array:
        weight = self._split_weight
        if isinstance(doutputs, SplitLogits):
            return doutputs.share
        if weight is None:
            return np.asarray(doutputs)
        return weight.slicing.own(np.pad(doutputs, [(0, 0)] * (doutputs.ndim - 1) + [(0, weight.padding)]))

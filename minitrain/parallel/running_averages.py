"""Running statistics, such as BatchNorm's, moved once a step by the mean over all ranks' micro-batches."""

import numpy as np

from minitrain.comm import Communicator
from minitrain.comm.row_sums import gather_in_order, ordered_sum
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.parameter import RunningAverage


def require_one_use(buffer: RunningAverage, uses: int) -> None:
    if uses > 1 and not buffer.frozen:
        raise UsageError(
            f"the layer that holds {buffer.name} is used twice, but one running average cannot serve two inputs. "
            "Make a layer for each place; they may share `weight` and `bias`"
        )


class Observations:
    """One row a micro-batch: its number of examples, then every buffer's observation times that number."""

    def __init__(self, buffers: list[RunningAverage], comm: Communicator) -> None:
        self._buffers = [buffer for buffer in buffers if not buffer.frozen]
        self._comm = comm
        self._rows: list[Array] = []

    def before_backward(self) -> None:
        for buffer in self._buffers:
            buffer.observations.clear()

    def after_backward(self, examples: int) -> None:
        if not self._buffers:
            return
        for buffer in self._buffers:
            require_one_use(buffer, len(buffer.observations))
        seen = [buffer.observed if buffer.observations else buffer.data for buffer in self._buffers]
        self._rows.append(examples * np.concatenate([[1.0], *seen], dtype=np.float64))

    def update(self, count: int) -> None:
        """Collective. The rows are added in micro-batch order, so that the number of ranks does not matter."""
        if not self._buffers:
            return
        sums = ordered_sum(gather_in_order(np.array(self._rows), self._comm))
        examples, sums = sums[0], sums[1:]
        for buffer in self._buffers if examples else ():
            buffer.update(sums[: buffer.data.size] / examples, count)
            sums = sums[buffer.data.size :]

    def clear(self) -> None:
        self._rows.clear()

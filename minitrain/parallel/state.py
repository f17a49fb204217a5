"""The part of one unit that this rank updates: master weights, optimiser state, and their whole tensors."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array
from minitrain.nn.kernels.half import is_half, narrow
from minitrain.nn.parameter import Parameter
from minitrain.parallel.frozen import Frozen
from minitrain.parallel.zero_stage import ZeroStage

# An update makes a dozen passes over its arrays. In blocks of this many elements they stay in the cache.
_BLOCK = 1 << 17


class UnitState:
    """An `array` is "weights", or one that `state_names` gives for a parameter's name, such as Adam's "m".

    In mixed precision "weights" is a float32 master copy; otherwise it is the ZeRO stage's own parameters. Any
    other array is as long, less the parameters that have no use for it. `comm` is the ranks that share the unit.
    """

    def __init__(
        self, zero_stage: ZeroStage, state_names: Callable[[str], Sequence[str]], comm: Communicator
    ) -> None:
        self.zero_stage = zero_stage
        self.comm = comm
        unit, owned = zero_stage.unit, zero_stage.owned
        self.layout = unit.layout
        # For each parameter that this rank owns some of: where that lies in its tensor, and in "weights".
        spans = dict(zip(self.layout.parameters, self.layout.spans, strict=True))
        self.parts = {
            parameter.name: (_shifted(part, spans[parameter].start), _shifted(part, owned.start))
            for parameter, part in self.layout.overlaps(owned)
        }

        self.weights = zero_stage.parameters
        if is_half(unit.dtype):  # Frozen weights have a master copy too, so that they are saved unrounded.
            kind = "parameters" if unit.frozen else "optimizer"
            self.weights = comm.meter.zeros(kind, len(self.weights), np.dtype(np.float32))
        self.arrays = {"weights": self.weights}
        # The elements that an array skips before a parameter.
        self._left_out: dict[tuple[str, str], int] = {}
        for array in dict.fromkeys(array for p in self.layout.parameters for array in state_names(p.name)):
            left_out = 0
            for name, (_, part) in self.parts.items():
                if array in state_names(name):
                    self._left_out[array, name] = left_out
                else:
                    left_out += part.stop - part.start
            self.arrays[array] = comm.meter.zeros(
                "optimizer", len(self.weights) - left_out, self.weights.dtype
            )

    def blocks(self, part: slice, kind: Callable[[Parameter], object]) -> Iterator[tuple[slice, Parameter]]:
        """Cut `part` of the flat buffer into (positions in "weights", a parameter that stands for all there).

        Neighbours of the same `kind` may share a block. Padding is left out, and so are those of kind None.
        """
        runs: list[tuple[int, int, Parameter]] = []
        for parameter, span in self.layout.overlaps(part):
            span = _shifted(span, self.zero_stage.owned.start)
            if kind(parameter) is not None:
                continues = runs and runs[-1][1] == span.start and kind(runs[-1][2]) == kind(parameter)
                runs.append((runs.pop()[0] if continues else span.start, span.stop, parameter))
        for start, stop, parameter in runs:
            for block in range(start, stop, _BLOCK):
                yield slice(block, min(block + _BLOCK, stop)), parameter

    def view(self, array: str, name: str, block: slice) -> Array:
        """The values of `array` for a block of "weights" that the parameter `name` stands for."""
        return self.arrays[array][_shifted(block, self._left_out.get((array, name), 0))]

    def owned(self, array: str) -> Array:
        """`array` laid out like "weights", with zeros for the parameters that do not use it."""
        if len(self.arrays[array]) == len(self.weights):
            return self.arrays[array]
        filled = np.zeros_like(self.weights)
        for name, (_, part) in self.parts.items():
            if (array, name) in self._left_out:
                filled[part] = self.view(array, name, part)
        return filled

    def gather(self, owned: Array, comm: Communicator) -> dict[str, Array]:
        """Unpadded tensors by name, from every rank's `owned` part. Collective; they may be live views."""
        flat = owned if len(owned) == self.layout.size else comm.all_gather(owned)
        return {p.name: view for p, view in zip(self.layout.parameters, self.layout.views(flat), strict=True)}

    def put(self, array: str, name: str, tensor: Array) -> None:
        """The inverse of `gather`: keep the owned part of a tensor, one of those in `parts`."""
        in_tensor, in_weights = self.parts[name]
        self.view(array, name, in_weights)[...] = tensor.reshape(-1)[in_tensor]

    def publish(self) -> None:
        """Round the master weights into the ZeRO stage's parameters."""
        if self.weights is not self.zero_stage.parameters:
            self.zero_stage.parameters[...] = narrow(self.weights, self.zero_stage.unit.dtype)
        if isinstance(self.zero_stage, Frozen):
            self.zero_stage.after_load(self.comm.with_own_counters())


def _shifted(part: slice, origin: int) -> slice:
    return slice(part.start - origin, part.stop - origin)

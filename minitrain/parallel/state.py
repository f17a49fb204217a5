"""The part of one unit that this rank updates: master weights, optimiser state, and their whole tensors."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array
from minitrain.nn.kernels.half import is_half, narrow
from minitrain.nn.parameter import Parameter
from minitrain.parallel.zero_stage import Stage

# An update makes a dozen passes over its arrays. In blocks of this many elements they stay in the cache.
_BLOCK = 1 << 17


class UnitState:
    """`arrays` has "weights" and each of `names`, all as long as the stage's `owned` slice.

    In mixed precision "weights" is a float32 master copy; otherwise it is the stage's own parameters.
    Sums over the model leave out a parameter unless it `counts` here: another unit or rank has a copy that does.
    """

    def __init__(
        self, stage: Stage, names: Sequence[str], comm: Communicator, counts: Callable[[Parameter], bool]
    ) -> None:
        self.stage = stage
        self.layout = stage.unit.layout
        self._comm = comm
        mixed = is_half(stage.unit.dtype)
        self.dtype = np.dtype(np.float32) if mixed else stage.unit.dtype
        self.arrays = {"weights": stage.parameters}
        for name in ("weights", *names) if mixed else names:
            self.arrays[name] = comm.meter.zeros("optimizer", len(stage.parameters), self.dtype)
        # For each parameter that this rank owns some of: where that lies in it, and in the owned arrays.
        spans = dict(zip(self.layout.parameters, self.layout.spans, strict=True))
        self.parts = {
            parameter.name: (_shifted(part, spans[parameter].start), _shifted(part, stage.owned.start))
            for parameter, part in self.layout.overlaps(stage.owned)
        }
        self.blocks = list(self._blocks(stage.owned, lambda parameter: True))
        # For sums over the model. Even where all ranks own everything, each value must be counted once.
        self.blocks_to_count = list(self._blocks(self.layout.shard(comm.rank), counts))

    def put(self, array: str, name: str, tensor: Array) -> None:
        """Keep the owned part of a whole tensor, one of those in `parts`."""
        in_tensor, in_owned = self.parts[name]
        self.arrays[array][in_owned] = tensor.reshape(-1)[in_tensor]

    def publish(self) -> None:
        """Round the master weights into the stage's parameters."""
        if self.arrays["weights"] is not self.stage.parameters:
            self.stage.parameters[...] = narrow(self.arrays["weights"], self.stage.unit.dtype)

    def gather(self, owned_part: Array) -> dict[str, Array]:
        """Whole, unpadded tensors by name from every rank's part. Collective; they may be live views."""
        flat = owned_part if len(owned_part) == self.layout.size else self._comm.all_gather(owned_part)
        return {p.name: view for p, view in zip(self.layout.parameters, self.layout.views(flat), strict=True)}

    def _blocks(self, part: slice, wanted: Callable[[Parameter], bool]) -> Iterator[tuple[slice, bool]]:
        """(positions in the owned arrays, whether they decay) for all of `part` but frozen weights and padding."""
        runs: list[tuple[int, int, bool]] = []
        for parameter, span in self.layout.overlaps(part):
            if parameter.frozen or not wanted(parameter):
                continue
            span = _shifted(span, self.stage.owned.start)
            continues = runs and runs[-1][1:] == (span.start, parameter.decay)
            runs.append((runs.pop()[0] if continues else span.start, span.stop, parameter.decay))
        for start, stop, decay in runs:
            for block in range(start, stop, _BLOCK):
                yield slice(block, min(block + _BLOCK, stop)), decay


def _shifted(part: slice, origin: int) -> slice:
    return slice(part.start - origin, part.stop - origin)

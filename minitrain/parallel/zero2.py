"""ZeRO-2 shards the gradients too.

A rank only ever reads its own shard of the summed gradient. So reduce each unit's gradient as soon as
backward has made it, and free it: 4Ψ + 12Ψ/N bytes with fp32 Adam, plus one unit's gradient at a time.
The traffic is still 2Ψ, but each further micro-batch costs another reduce-scatter.
"""

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.parallel.unit import Unit


class Zero2:
    def __init__(self, unit: Unit, comm: Communicator, exact: bool = False) -> None:
        """Keep `unit` and `comm`, attach whole parameters, and set `owned`, `parameters` and `gradients`.

        `exact` changes nothing here: every micro-batch is reduced at once in any case.
        """
        self.unit = unit
        self.comm = comm
        self.owned = unit.layout.shard(comm.rank)
        self.whole_parameters = unit.whole_buffer("parameters")
        unit.attach_parameters(self.whole_parameters)
        self.parameters = self.whole_parameters[self.owned]
        self.gradients = unit.shard_buffer("gradients")

    def zero_gradients(self) -> None:
        """Forget the last step's gradients, in every buffer that this step will add to."""
        self.gradients.fill(0)

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, Cache]:
        return self.unit.forward(x, context)

    def backward(self, dy: Array | None, cache: Cache) -> Array | None:
        """Compute into a temporary buffer, add this rank's shard of the ranks' sum to `gradients`, free it."""
        whole_gradients = self.unit.whole_buffer("transient")
        self.unit.attach_gradients(whole_gradients)
        dx = self.unit.backward(dy, cache)
        self.unit.detach_gradients()
        self.comm.reduce_scatter(whole_gradients, out=self.gradients, accumulate=True)
        return dx

    def before_update(self) -> None:
        """Backward has reduced the gradients already."""

    def after_update(self) -> None:
        """Each rank has updated one shard; give every rank all of them."""
        self.comm.all_gather(self.parameters, out=self.whole_parameters)

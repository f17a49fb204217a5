"""ZeRO-3 shards the parameters too.

A unit's parameters are needed only while it computes. So gather them just before, and free them just after:
16Ψ/N bytes with fp32 Adam, plus one unit's parameters and gradient at a time. Forward and backward each
gather, which with the reduce-scatter makes 3Ψ elements of traffic for each micro-batch.
"""

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.parallel.unit import Unit


class Zero3:
    def __init__(self, unit: Unit, comm: Communicator, exact: bool = False) -> None:
        """Keep `unit` and `comm`; set `owned`, and `parameters` and `gradients` as zeros for that shard alone.

        `exact` changes nothing here: every micro-batch is reduced at once in any case.
        """
        self.unit = unit
        self.comm = comm
        self.owned = unit.layout.shard(comm.rank)
        self.parameters = unit.shard_buffer("parameters")
        self.gradients = unit.shard_buffer("gradients")

    def unshard(self) -> None:
        """Give the unit its whole parameters, from every rank's shard."""
        self.unit.attach_parameters(self.comm.all_gather(self.parameters))

    def reshard(self) -> None:
        """Free the whole parameters. Only this rank's shard remains."""
        self.unit.detach_parameters()

    def zero_gradients(self) -> None:
        """Forget the last step's gradients, in every buffer that this step will add to."""
        self.gradients.fill(0)

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, Cache]:
        """Gather, run, free, and return what the unit returned. A rank whose x is None gathers too."""
        self.unshard()
        y, cache = self.unit.forward(x, context)
        self.reshard()
        return y, cache

    def backward(self, dy: Array | None, cache: Cache) -> Array | None:
        """Gather, run into a temporary buffer, add this rank's shard of the ranks' sum to `gradients`, free."""
        self.unshard()
        whole_gradients = self.unit.whole_buffer("transient")
        self.unit.attach_gradients(whole_gradients)
        dx = self.unit.backward(dy, cache)
        self.unit.detach_gradients()
        self.reshard()
        self.comm.reduce_scatter(whole_gradients, out=self.gradients, accumulate=True)
        return dx

    def before_update(self) -> None:
        """Backward has reduced the gradients already."""

    def after_update(self) -> None:
        """The next forward pass gathers the updated shards."""

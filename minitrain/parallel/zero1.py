"""ZeRO-1 shards the optimiser state.

An all-reduce is a reduce-scatter and then an all-gather. Put the update between the two halves, and each
rank updates only its shard, so it needs only that shard's optimiser state: 8Ψ + 8Ψ/N bytes with fp32 Adam.
What is gathered is now parameters rather than gradients, so the traffic is DDP's 2Ψ.
"""

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.parallel.unit import Unit


class Zero1:
    def __init__(self, unit: Unit, comm: Communicator, exact: bool = False) -> None:
        """Keep the arguments, attach whole parameters and gradients, and set the rest of `ZeroStage`."""
        self.unit = unit
        self.comm = comm
        self.exact = exact
        self.owned = unit.layout.shard(comm.rank)
        self.whole_parameters = unit.whole_buffer("parameters")
        self.whole_gradients = unit.whole_buffer("gradients")
        unit.attach_parameters(self.whole_parameters)
        unit.attach_gradients(self.whole_gradients)
        # The whole buffers stay alive anyway, so the shards are views. An exact total must outlive the
        # zeroing between micro-batches, and so needs memory of its own.
        self.parameters = self.whole_parameters[self.owned]
        self.gradients = unit.shard_buffer("gradients") if exact else self.whole_gradients[self.owned]

    def zero_gradients(self) -> None:
        """Forget the last step's gradients, in every buffer that this step will add to."""
        (self.gradients if self.exact else self.whole_gradients).fill(0)

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, Cache]:
        return self.unit.forward(x, context)

    def backward(self, dy: Array | None, cache: Cache) -> Array | None:
        """Accumulate locally, sending nothing. If exact: start from zero, and add to `gradients`."""
        if not self.exact:
            return self.unit.backward(dy, cache)
        self.whole_gradients.fill(0)
        dx = self.unit.backward(dy, cache)
        self.comm.reduce_scatter(self.whole_gradients, out=self.gradients, accumulate=True)
        return dx

    def before_update(self) -> None:
        """Leave this rank's shard of the sum over all ranks in `gradients`. If exact, it is there already."""
        if not self.exact:
            self.comm.reduce_scatter(self.whole_gradients, out=self.gradients)

    def after_update(self) -> None:
        """Each rank has updated one shard; give every rank all of them."""
        self.comm.all_gather(self.parameters, out=self.whole_parameters)

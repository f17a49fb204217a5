"""Plain data parallelism: every rank holds everything, and all of them make the same update.

With fp32 Adam a rank holds 16Ψ bytes: 4 of parameters, 4 of gradients and 8 of optimiser state for each of
the Ψ parameters. It sends 2Ψ elements per step, in one all-reduce.
"""

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.parallel.unit import Unit


class DDP:
    def __init__(self, unit: Unit, comm: Communicator, exact: bool = False) -> None:
        self.unit = unit
        self.comm = comm
        self.owned = slice(0, unit.layout.size)
        self.parameters = unit.whole_buffer("parameters")
        self.gradients = unit.whole_buffer("gradients")
        unit.attach_parameters(self.parameters)
        unit.attach_gradients(self.gradients)
        # Adding a rank's own micro-batches first makes the order of the sum depend on N. An exact run
        # instead adds each round of micro-batches to this shard of the total.
        self.exact_total = unit.shard_buffer("gradients") if exact else None

    def zero_gradients(self) -> None:
        """Forget the last step's gradients, in every buffer that this step will add to."""
        self.gradients.fill(0)
        if self.exact_total is not None:
            self.exact_total.fill(0)

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, Cache]:
        return self.unit.forward(x, context)

    def backward(self, dy: Array | None, cache: Cache) -> Array | None:
        """Accumulate locally, sending nothing. If exact: start from zero, and add to `exact_total`."""
        if self.exact_total is None:
            return self.unit.backward(dy, cache)
        self.gradients.fill(0)
        dx = self.unit.backward(dy, cache)
        self.comm.reduce_scatter(self.gradients, out=self.exact_total, accumulate=True)
        return dx

    def before_update(self) -> None:
        """Leave the sum over all ranks in `gradients`. If exact, only the all-gather remains to be done."""
        if self.exact_total is None:
            self.comm.all_reduce(self.gradients, out=self.gradients)
        else:
            self.comm.all_gather(self.exact_total, out=self.gradients)

    def after_update(self) -> None:
        """Equal gradients gave equal updates, so the ranks agree already."""

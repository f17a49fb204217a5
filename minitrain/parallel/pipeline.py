"""Pipeline parallelism: each of P stages holds consecutive layers, and so Ψ/P of the parameters.

Activations travel forward and their gradients back: one message each way for a micro-batch and a boundary,
however many parameters there are. The caller's loop stays forward, backward, forward, backward. But a stage
only notes a backward pass as owed, and runs it when its schedule says so.
"""

from collections import deque
from dataclasses import dataclass

from minitrain.comm import Communicator
from minitrain.comm.messages import Message
from minitrain.errors import RunError
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.layer import Context
from minitrain.parallel.running_averages import Observations
from minitrain.parallel.schedules import BACKWARD, FORWARD, Schedule
from minitrain.parallel.sharded_model import ShardedModel


@dataclass
class Owed:
    dy: Array | None  # Known only on the last stage.
    caches: list[Cache]
    examples: int
    last: bool  # Whether the step has no further micro-batch.


class OneStage:
    """No pipeline: plain accumulation, in which each backward pass runs at once."""

    def __init__(self, model: ShardedModel, observations: Observations) -> None:
        self.model = model
        self.observations = observations
        self.most_in_flight = 0  # Micro-batches whose activations were held at once.

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, list[Cache]]:
        if context.training:
            self.most_in_flight = 1
        return self.model.forward(x, context)

    def backward(self, owed: Owed) -> None:
        self.run_backward(owed, owed.dy)

    def drain(self) -> None:
        """Nothing is ever owed."""

    def run_backward(self, owed: Owed, dy: Array | None) -> Array | None:
        """One backward pass through this rank's layers. Returns dx."""
        if dy is None and owed.examples:  # It would pass for an idle rank, and learn nothing.
            raise RunError("no gradient came from the next stage; does its ShardedModel.backward return dx?")
        self.observations.before_backward()
        dx = self.model.backward(dy if owed.examples else None, owed.caches, last=owed.last)
        self.observations.after_backward(owed.examples)
        return dx


class Pipeline(OneStage):
    """Runs this rank's stage of the model under a schedule."""

    def __init__(
        self, model: ShardedModel, group: Communicator, schedule: Schedule, observations: Observations
    ) -> None:
        """`group` has one rank for each stage, in the order of the layers."""
        super().__init__(model, observations)
        self.group = group
        self.schedule = schedule
        self.before = group.rank - 1 if group.rank > 0 else None
        self.behind = group.rank + 1 if group.rank < group.size - 1 else None
        self._owed: deque[Owed] = deque()
        self._outgoing: tuple[Message, int] | None = None
        self._next: str
        self._restart()

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, list[Cache]]:
        """Only the first stage reads x, and only the last has outputs."""
        if parcel := self._exchange(self.before):
            x = parcel.array
            if context.draws is not None:
                context.draws.update(parcel.note)  # A Dropout that two stages share goes on counting.
        elif x is not None and self.behind is not None:
            x = x.copy()  # The caller may fill its array anew before this backward pass is run.
        y, caches = self.model.forward(x, context)
        if self.behind is not None:
            y, self._outgoing = None, (Message(y, dict(context.draws or {})), self.behind)
        if not context.training:
            self._exchange(None)
        else:
            self.most_in_flight = max(self.most_in_flight, len(self._owed) + 1)
            if self._next == FORWARD:
                self._next = next(self._instructions)
        return y, caches

    def backward(self, owed: Owed) -> None:
        """Run whichever backward passes the schedule has before its next forward pass."""
        self._owed.append(owed)
        while self._owed and self._next == BACKWARD:
            self._run_oldest_backward()
            self._next = next(self._instructions)
        if owed.last:
            self.drain()

    def drain(self) -> None:
        """End the step: run the backward passes that are still owed, and send what is left."""
        while self._owed:
            self._run_oldest_backward()
        self._exchange(None)
        self._restart()

    def _run_oldest_backward(self) -> None:
        owed = self._owed.popleft()
        parcel = self._exchange(self.behind)
        dx = self.run_backward(owed, parcel.array if parcel else owed.dy)
        if self.before is not None:
            self._outgoing = Message(dx), self.before

    def _exchange(self, source: int | None) -> Message | None:
        """Send the last pass's result while receiving the next one's input.

        In 1F1B two neighbours send to each other at the same moment. If each waited for its send, neither
        would ever receive.
        """
        (parcel, destination), self._outgoing = self._outgoing or (None, 0), None
        if parcel is None and source is None:
            return None
        return self.group.send_receive(parcel, destination, source)

    def _restart(self) -> None:
        self._instructions = self.schedule(self.group.rank, self.group.size)
        self._next = next(self._instructions)

"""Pipeline parallelism: the chain of layers is cut into pipeline stages, and each of P ranks holds Ψ/P parameters.

Activations travel forward and their gradients back: one message each way for a micro-batch and a boundary,
however many parameters there are. A rank runs the list of instructions that its schedule gives it. It never waits
for a send, only for the result that its next pass needs. So any schedule whose passes can run in some order, runs.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from minitrain.comm import Communicator
from minitrain.comm.messages import Message
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.parallel.schedules import BACKWARD, FORWARD, Instruction
from minitrain.parallel.sharded_model import ShardedModel


class Pipeline:
    """`stages` are this rank's pipeline stages by number, and `stage_ranks` has the rank in `group` of every one."""

    def __init__(
        self,
        stages: Mapping[int, ShardedModel],
        stage_ranks: Sequence[int],
        group: Communicator,
        has_weight_passes: bool = False,
    ) -> None:
        self.stages = stages
        self.stage_ranks = stage_ranks
        self.group = group
        self.has_weight_passes = has_weight_passes  # If so, backward is run twice; see split_backward.py.
        self.last_stage = len(stage_ranks) - 1
        self.most_in_flight = 0.0  # Micro-batches whose activations were held at once.
        self._inbox: dict[Instruction, Message] = {}  # By the pass that is to use each.

    def run(
        self,
        instructions: Sequence[Instruction],
        inputs: Sequence[tuple[Array | None, Context]],
        loss_gradient: Callable[[int, Array | None], Array | None],
        around_backward: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        """This rank's part of a step. `loss_gradient(micro-batch, y)` turns the last stage's y into its dy."""
        last_of_stage = {instruction.stage: instruction for instruction in instructions}
        caches: dict[tuple[int, int], list[Cache]] = {}
        dys: dict[tuple[int, int], Array | None] = {}

        for instruction in instructions:
            kind, number, stage = instruction
            key, last = (number, stage), instruction == last_of_stage[stage]
            if kind == FORWARD:
                y, caches[key] = self._forward(number, stage, *inputs[number])
                if stage == self.last_stage:
                    dys[key], y = loss_gradient(number, y), None
                self.most_in_flight = max(self.most_in_flight, len(caches) / len(self.stages))
            elif kind == BACKWARD:
                if stage < self.last_stage:
                    dys[key] = self._receive(instruction, stage + 1).array
                with around_backward(number):
                    if self.has_weight_passes:  # W needs the same caches.
                        self._backward(number, stage, dys[key], list(caches[key]), last)
                    else:
                        self._backward(number, stage, dys.pop(key), caches.pop(key), last)
            else:
                self.stages[stage].backward(dys.pop(key), caches.pop(key), last=last)
        self.group.finish_sends()

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, dict[int, list[Cache]]]:
        """One micro-batch through this rank's stages, with no schedule. Only the last stage's rank gets a y."""
        y, caches = None, {}
        for stage in sorted(self.stages):
            y, caches[stage] = self._forward(0, stage, x, context)
        self.group.finish_sends()
        return y, caches

    def backward(self, dy: Array | None, caches: dict[int, list[Cache]], *, last: bool) -> None:
        """The way back after `forward`."""
        for stage in sorted(self.stages, reverse=True):
            if stage < self.last_stage:
                dy = self._receive(Instruction(BACKWARD, 0, stage), stage + 1).array
            if self.has_weight_passes:
                self._backward(0, stage, dy, list(caches[stage]), last=False)
                self.stages[stage].backward(dy, caches.pop(stage), last=last)
            else:
                self._backward(0, stage, dy, caches.pop(stage), last)
        self.group.finish_sends()

    def _forward(
        self, number: int, stage: int, x: Array | None, context: Context
    ) -> tuple[Array | None, list[Cache]]:
        """Only the first stage reads x, and only the last returns its y."""
        if stage > 0:
            message = self._receive(Instruction(FORWARD, number, stage), stage - 1)
            x = message.array
            if context.draws is not None:
                context.draws.update(message.note)  # A Dropout that two stages share goes on counting.
        y, caches = self.stages[stage].forward(x, context)
        if stage == self.last_stage:
            return y, caches
        self._send(Instruction(FORWARD, number, stage + 1), Message(y, dict(context.draws or {})))
        return None, caches

    def _backward(self, number: int, stage: int, dy: Array | None, caches: list[Cache], last: bool) -> None:
        dx = self.stages[stage].backward(dy, caches, last=last)
        if stage > 0:
            self._send(Instruction(BACKWARD, number, stage - 1), Message(dx))

    def _send(self, to: Instruction, message: Message) -> None:
        if to.stage in self.stages:
            self._inbox[to] = message
        else:
            self.group.start_send(Message(message.array, (to, message.note)), self.stage_ranks[to.stage])

    def _receive(self, instruction: Instruction, from_stage: int) -> Message:
        """A rank's messages arrive in the order of its own passes, so those that are early wait in the inbox."""
        while instruction not in self._inbox:
            message = self.group.receive_message(self.stage_ranks[from_stage])
            to, note = message.note
            self._inbox[to] = Message(message.array, note)
        return self._inbox.pop(instruction)

"""Messages whose receiver does not know their shape, such as a pipeline's activations."""

import pickle
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from minitrain.comm.link import Link, in_messages
from minitrain.nn.arrays import Array

if TYPE_CHECKING:
    from minitrain.comm.supervision.guard import Guard

_TAG = 5  # The collectives and the guard have those below.


@dataclass(frozen=True)
class Message:
    array: Array | None
    note: Any = None  # Any small Python object.


class MessageQueue:
    """A message travels in three parts: the length of its label, the label, and the array that the label describes."""

    def __init__(self) -> None:
        # Each send's destination, and its request, which keeps its array alive.
        self._under_way: list[tuple[int, Any]] = []

    def start_send(self, link: Link, guard: "Guard", message: Message, destination: int) -> None:
        array = None if message.array is None else np.ascontiguousarray(message.array)
        label = pickle.dumps((message.note, None if array is None else (array.shape, array.dtype)))
        header = [np.array([len(label)]), np.frombuffer(label, np.uint8)]
        for each in header if array is None else [*header, array]:
            for part in in_messages(each):
                self._under_way.append((destination, link.mpi_comm.Isend(part, destination, _TAG)))
        guard.bytes_sent += 8 + len(label)
        link.bytes_sent += 0 if array is None else array.nbytes
        self._forget_finished()

    def receive(self, link: Link, guard: "Guard", source: int) -> Message:
        def filled(out: Array) -> Array:
            for part in in_messages(out):
                guard.wait_for("receive_message()", source, link.mpi_comm.Irecv(part, source, _TAG))
            return out

        length = filled(np.empty(1, int))[0]
        note, described = pickle.loads(filled(np.empty(length, np.uint8)).tobytes())
        message = Message(None if described is None else filled(np.empty(*described)), note)
        self._forget_finished()
        return message

    def finish_sends(self, link: Link, guard: "Guard") -> None:
        while self._under_way:
            guard.wait_for("finish_sends()", *self._under_way.pop(0))

    def _forget_finished(self) -> None:
        self._under_way = [(rank, request) for rank, request in self._under_way if not request.Test()]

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


def send_receive(
    link: Link, guard: "Guard", parcel: Message | None, destination: int, source: int | None
) -> Message | None:
    """Start all of the sending before any waiting: two neighbours that each waited to send would deadlock.

    A parcel is three messages: the length of its label, the label, and the array that the label describes.
    """
    sends = []
    if parcel:
        array = None if parcel.array is None else np.ascontiguousarray(parcel.array)
        label = pickle.dumps((parcel.note, None if array is None else (array.shape, array.dtype)))
        messages = [
            np.array([len(label)]),
            np.frombuffer(label, np.uint8),
            *([] if array is None else [array]),
        ]
        sends = [
            link.mpi_comm.Isend(part, destination, _TAG) for each in messages for part in in_messages(each)
        ]
        guard.bytes_sent += 8 + len(label)
        link.bytes_sent += 0 if array is None else array.nbytes

    def receive(out: Array, source: int) -> Array:
        for part in in_messages(out):
            guard.wait_for("send_receive(), receiving", source, link.mpi_comm.Irecv(part, source, _TAG))
        return out

    received = None
    if source is not None:
        length = receive(np.empty(1, int), source)[0]
        note, described = pickle.loads(receive(np.empty(length, np.uint8), source).tobytes())
        received = Message(None if described is None else receive(np.empty(*described), source), note)
    for request in sends:
        guard.wait_for("send_receive(), sending", destination, request)
    return received

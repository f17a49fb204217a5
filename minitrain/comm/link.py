"""Point-to-point messages: what the collective algorithms are written on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minitrain import machine
from minitrain.meter.meter import Meter
from minitrain.nn.arrays import Array, DType

DATA_TAG = 0


def as_bytes(array: Array) -> Array:
    """Everything travels as bytes, which also serves types that MPI does not know, such as bfloat16."""
    if not array.flags.c_contiguous:
        raise ValueError("MPI needs a C-contiguous buffer, and would scramble this one")
    return (array if array.ndim == 1 else array.reshape(-1)).view(np.uint8)


def in_messages(array: Array) -> list[Array]:
    """An array's bytes, in parts if they are too many for one message. MPI delivers the parts in order."""
    data, longest = as_bytes(array), machine.LONGEST_MESSAGE
    return [data] if len(data) <= longest else np.split(data, range(longest, len(data), longest))


class Link:
    """Moves contiguous arrays between the `size` ranks of a group, and counts the bytes it sends."""

    def __init__(self, mpi_comm: Any, meter: Meter, wait: Callable[[list[Any]], None]) -> None:
        self.mpi_comm = mpi_comm
        self.rank: int = mpi_comm.rank
        self.size: int = mpi_comm.size
        self.wait = wait
        self.bytes_sent = 0
        self.tree_ranks = 1  # See Communicator.add_in_trees_of.
        self.agreement: Callable[[list[Any]], None] | None = None  # The guard's, if it is still to be made.
        self._meter = meter

    def exchange(self, sends: Sequence[tuple[Array, int]], receives: Sequence[tuple[Array, int]]) -> None:
        """Send and receive these (array, rank) pairs, all at once, so that their order cannot deadlock."""
        # Sends first: otherwise the handshake for one direction can queue behind the other's data.
        requests = [
            self.mpi_comm.Isend(part, to, DATA_TAG) for array, to in sends for part in in_messages(array)
        ]
        self.agree(requests)
        requests += [
            self.mpi_comm.Irecv(part, by, DATA_TAG) for array, by in receives for part in in_messages(array)
        ]
        self.bytes_sent += sum(array.nbytes for array, _ in sends)
        self.wait(requests)

    def agree(self, sends: list[Any]) -> None:
        """Data may set out before the ranks have compared their calls, but none is received until they have."""
        agreement, self.agreement = self.agreement, None
        if agreement:
            agreement(sends)

    def send(self, array: Array, destination: int) -> None:
        """May block until `destination` receives: a ring in which everyone sends first deadlocks."""
        self.exchange([(array, destination)], [])

    def receive(self, out: Array, source: int) -> None:
        self.exchange([], [(out, source)])

    def send_receive(self, array: Array, destination: int, out: Array, source: int) -> None:
        self.exchange([(array, destination)], [(out, source)])

    def scratch(self, size: int, dtype: DType) -> Array:
        """A temporary buffer that shows in the memory figures."""
        return self._meter.empty("transient", size, dtype)

    def others(self) -> list[int]:
        """The other ranks, starting with the next, so that they do not all address rank 0 first."""
        return [*range(self.rank + 1, self.size), *range(self.rank)]

    def pieces(self, array: Array) -> list[Array]:
        """A flat array as `size` consecutive views, one per rank. Their lengths differ by one at most."""
        length, ranks = len(array), self.size
        return [array[length * rank // ranks : length * (rank + 1) // ranks] for rank in range(ranks)]

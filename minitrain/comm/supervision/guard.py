"""Before any data is received, ranks compare what they are about to do.

Left to MPI, mismatched calls hang, abort, or return garbage with no error at all.
"""

import hashlib
import sys
from functools import lru_cache
from typing import Any

from mpi4py import MPI

from minitrain.comm.link import DATA_TAG
from minitrain.comm.supervision import frames, stalls
from minitrain.comm.supervision.errors import CollectiveMismatch, CollectiveTimeout
from minitrain.comm.supervision.job import Job

_HEADER_TAG, _DETAILS_TAG, _SEND_TAG, _RECEIVE_TAG = 1, 2, 3, 4
_HEADER_BYTES, _DETAILS_BYTES = 16, 1024


@lru_cache(maxsize=1024)
def _header(call: str) -> bytes:
    return hashlib.blake2b(call.encode(), digest_size=_HEADER_BYTES).digest()


class Guard:
    """Checks the calls of one group of ranks, and waits for them with a deadline."""

    def __init__(self, job: Job, mpi_comm: Any, timeout: float) -> None:
        self.timeout = timeout
        self.bytes_sent = 0
        self._job = job
        self._comm = mpi_comm
        self._call = ""
        self._broken: Exception | None = None
        self._world_ranks = mpi_comm.group.Translate_ranks(range(mpi_comm.size), MPI.COMM_WORLD.group)
        self._others = [rank for rank in range(mpi_comm.size) if rank != mpi_comm.rank]
        self._mine = bytearray(_HEADER_BYTES)
        self._theirs = bytearray(_HEADER_BYTES * len(self._others))
        # Persistent requests are cheap to restart. One for each rank also shows who has not arrived.
        slots = memoryview(self._theirs)
        self._requests = [
            mpi_comm.Recv_init(slots[index * _HEADER_BYTES : (index + 1) * _HEADER_BYTES], rank, _HEADER_TAG)
            for index, rank in enumerate(self._others)
        ] + [mpi_comm.Send_init(self._mine, rank, _HEADER_TAG) for rank in self._others]

    def agree(self, call: str, sends: list[Any]) -> None:
        """Return once every rank has made this call. If one made another, drop all ranks' `sends` and raise."""
        self._begin(call)
        self._mine[:] = _header(call)
        MPI.Prequest.Startall(self._requests)
        self.bytes_sent += len(self._theirs)
        self.wait(self._requests, self._others)
        if self._theirs != self._mine * len(self._others):
            error, found = self._mismatch(self._others), MPI.Status()
            while self._comm.Iprobe(MPI.ANY_SOURCE, DATA_TAG, found):  # It was sent before the details.
                self._comm.Recv(bytearray(found.count), found.source, DATA_TAG)
            self.wait(sends)
            self.agree("the end of a mismatch", [])  # No new data may set out while a rank drops the old.
            raise error

    def announce(self, message: str, destination: int) -> None:
        """Return once `destination` expects a message as described. If it expects another, raise on both."""
        self._compare(f"send({message}) to", message, destination, _SEND_TAG, _RECEIVE_TAG)

    def expect(self, message: str, source: int) -> None:
        self._compare(f"receive({message}) from", message, source, _RECEIVE_TAG, _SEND_TAG)

    def wait_for(self, call: str, peer: int, request: Any) -> None:
        """Wait for a message that is under way to or from `peer`."""
        self._begin(call)
        self.wait([request], [peer])

    def wait(self, requests: list[Any], senders: list[int] | None = None) -> None:
        """Wait for `requests`, of which the first few depend on the ranks in `senders` showing up."""

        def absent() -> list[int]:
            pairs = zip(senders or [], requests, strict=False)
            return [self._world_ranks[rank] for rank, request in pairs if not request.Get_status()]

        try:
            self._job.wait(requests, self._call, absent, self.timeout, transferring=senders is None)
        except (CollectiveMismatch, CollectiveTimeout) as error:
            self._broken = error  # Its requests are still open, and would swallow the next call's messages.
            raise

    def _begin(self, call: str) -> None:
        if self._broken:
            raise self._broken
        self._call = call

    def _compare(self, action: str, message: str, peer: int, my_tag: int, their_tag: int) -> None:
        self._begin(f"{action} rank {peer}")
        mine, theirs = _header(message), bytearray(_HEADER_BYTES)
        self.bytes_sent += len(mine)
        self.wait([self._comm.Irecv(theirs, peer, their_tag), self._comm.Isend(mine, peer, my_tag)], [peer])
        if theirs != mine:
            raise self._mismatch([peer])

    def _mismatch(self, others: list[int]) -> CollectiveMismatch:
        """The ranks know that they differ, so now they tell each other how."""
        mine = f"{self._call} at {frames.call_site(sys._getframe())}".encode()[:_DETAILS_BYTES]
        theirs = {rank: bytearray(_DETAILS_BYTES) for rank in others}
        receives = [self._comm.Irecv(buffer, rank, _DETAILS_TAG) for rank, buffer in theirs.items()]
        self.wait(receives + [self._comm.Isend(mine, rank, _DETAILS_TAG) for rank in others], others)
        theirs[self._comm.rank] = bytearray(mine)
        calls = {rank: details.rstrip(b"\0").decode(errors="replace") for rank, details in theirs.items()}
        return stalls.mismatch({self._world_ranks[rank]: call for rank, call in calls.items()})

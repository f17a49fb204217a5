"""Before any data moves, ranks compare what they are about to do.

Left to MPI, mismatched calls hang, abort, or return garbage with no error at all.
"""

import hashlib
import sys
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

from mpi4py import MPI

from minitrain.comm.errors import CollectiveMismatch
from minitrain.comm.job import Job

_HEADER_TAG, _DETAILS_TAG, _MESSAGE_TAG = 1, 2, 3
_HEADER_BYTES, _DETAILS_BYTES = 16, 1024
_PACKAGE = str(Path(__file__).parent)


@lru_cache(maxsize=1024)
def _header(call: str) -> bytes:
    return hashlib.blake2b(call.encode(), digest_size=_HEADER_BYTES).digest()


def _call_site() -> str:
    """The innermost line outside this package."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return "an unknown line" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _details(call: str) -> bytes:
    return f"{call} at {_call_site()}".encode()[:_DETAILS_BYTES]


def _text(details: bytes | bytearray) -> str:
    return details.rstrip(b"\0").decode(errors="replace")


class Guard:
    """Checks the calls of one group of ranks, and waits for them with a deadline."""

    def __init__(self, job: Job, mpi_comm: Any, timeout: float) -> None:
        self.timeout = timeout
        self.bytes_sent = 0
        self._job = job
        self._comm = mpi_comm
        self._call = ""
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

    def agree(self, call: str) -> None:
        """Return once every rank has made this call. If one made another, raise on all of them."""
        self._call = call
        self._mine[:] = _header(call)
        MPI.Prequest.Startall(self._requests)
        self.bytes_sent += len(self._theirs)
        self.wait(self._requests, self._others)
        if self._theirs != self._mine * len(self._others):
            raise self._mismatch(self._everyones_details(call))

    def announce(self, message: str, destination: int) -> None:
        """Precede a point-to-point message with its description."""
        self._call = f"send({message}) to rank {destination}"
        details = _header(message) + _details(self._call)
        self.bytes_sent += len(details)
        self.wait([self._comm.Issend(details, destination, _MESSAGE_TAG)], [destination])

    def expect(self, message: str, source: int) -> None:
        """Raise unless the next message from `source` is as described."""
        self._call = f"receive({message}) from rank {source}"
        theirs = bytearray(_HEADER_BYTES + _DETAILS_BYTES)
        self.wait([self._comm.Irecv(theirs, source, _MESSAGE_TAG)], [source])
        if theirs[:_HEADER_BYTES] != _header(message):
            mine = _text(_details(self._call))
            raise self._mismatch({source: _text(theirs[_HEADER_BYTES:]), self._comm.rank: mine})

    def wait(self, requests: list[Any], senders: list[int] | None = None) -> None:
        """Wait for `requests`, of which the first few depend on the ranks in `senders` showing up."""

        def absent() -> list[int]:
            pairs = zip(senders or [], requests, strict=False)
            return [self._world_ranks[rank] for rank, request in pairs if not request.Get_status()]

        self._job.wait(requests, self._call, absent, self.timeout, transferring=senders is None)

    def _everyones_details(self, call: str) -> dict[int, str]:
        mine = _details(call)
        theirs = {rank: bytearray(_DETAILS_BYTES) for rank in self._others}
        receives = [self._comm.Irecv(buffer, rank, _DETAILS_TAG) for rank, buffer in theirs.items()]
        self.wait(receives + [self._comm.Isend(mine, rank, _DETAILS_TAG) for rank in theirs], self._others)
        return {rank: _text(details) for rank, details in theirs.items()} | {self._comm.rank: _text(mine)}

    def _mismatch(self, calls: dict[int, str]) -> CollectiveMismatch:
        lines = [f"  rank {self._world_ranks[rank]}: {calls[rank]}" for rank in sorted(calls)]
        return CollectiveMismatch("\n".join(["the ranks made different calls:", *lines]))

"""The Communicator: collectives on NumPy arrays that are checked, counted and timed."""

import copy
import importlib
import math
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from minitrain.comm import messages, unequal
from minitrain.comm.buffers import check_divisible, describe, flat_input, flat_output
from minitrain.comm.link import Link
from minitrain.comm.supervision.mpi_library import start_mpi
from minitrain.errors import UsageError
from minitrain.meter.meter import Meter
from minitrain.nn.arrays import Array

T = TypeVar("T")

COLLECTIVES = {"ordered": "ordered", "ring": "ring", "mpi": "native"}  # The module of each variant.
DEFAULT_TIMEOUT = 300.0
_OPERATIONS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


@dataclass
class Traffic:
    calls: int = 0
    bytes_sent: int = 0
    seconds: float = 0.0  # Waiting for the slowest rank included.


class Communicator:
    """A group of ranks: all of the job's, or those of an mpi4py communicator, or a part made by `split`.

    Every rank of the group must make the same calls in the same order. If they do not, or if one is more
    than `timeout` seconds late, the call raises instead of hanging. Inputs in any memory order are copied
    as needed; an `out` must be C-contiguous. `traffic` has the totals of each collective.
    """

    def __init__(
        self, collectives: str = "ordered", *, timeout: float = DEFAULT_TIMEOUT, mpi_comm: Any = None
    ) -> None:
        if collectives not in COLLECTIVES:
            raise UsageError(f"collectives must be one of {', '.join(COLLECTIVES)}, not {collectives!r}")
        mpi = start_mpi(timeout)
        from minitrain.comm.supervision.guard import Guard  # These need MPI to be loaded.
        from minitrain.comm.supervision.job import this_job

        job = this_job()
        own = job.duplicate(mpi.COMM_WORLD if mpi_comm is None else mpi_comm, timeout)
        self._self_comm = mpi.COMM_SELF
        self.rank: int = own.rank
        self.size: int = own.size
        self.ranks_on_machine = job.ranks_on_machine
        self.collectives = collectives
        self.axis = ""  # Of a mesh, for the timeline: several axes use the same collectives.
        self.traffic: dict[str, Traffic] = defaultdict(Traffic)
        self.meter = Meter()
        self.guard = Guard(job, own, timeout)
        self._link = Link(own, self.meter, self.guard.wait)
        self._messages = messages.MessageQueue()
        self._algorithms = importlib.import_module(f"minitrain.comm.{COLLECTIVES[collectives]}")

    @property
    def bytes_sent(self) -> int:
        return sum(traffic.bytes_sent for traffic in self.traffic.values())

    def all_reduce(self, x: Array, out: Array | None = None, *, op: str = "sum") -> Array:
        """Every rank gets the elementwise "sum", "max" or "min" of all ranks' x. `out` may be x."""
        combine, x = _operation(op), np.asarray(x)
        out = np.empty(x.shape, x.dtype) if out is None else out
        arrays = flat_input(x), flat_output(out, x.size, x.dtype)
        self._run("all_reduce", f"{describe(x)}, {op}", self._algorithms.all_reduce, *arrays, combine)
        return out

    def reduce_scatter(
        self, x: Array, out: Array | None = None, *, op: str = "sum", accumulate: bool = False
    ) -> Array:
        """Rank r gets the r-th of N equal pieces of the ranks' sum, flat. `out` may be that piece of x.

        With `accumulate`, the sum is added to what `out` holds.
        """
        combine, x = _operation(op), flat_input(x)
        size = check_divisible(x, self.size)
        if accumulate and out is None:
            raise ValueError("accumulate needs an `out` to add to")
        out = np.empty(size, x.dtype) if out is None else out
        shard = flat_output(out, size, x.dtype)
        call = "reduce_scatter", f"{describe(x)}, {op}", self._algorithms.reduce_scatter
        if not accumulate:
            self._run(*call, x, shard, combine)
        elif self.collectives == "ordered":
            self._run(*call, x, shard, combine, True)
        else:
            total = self._link.scratch(size, x.dtype)
            self._run(*call, x, total, combine)
            combine(shard, total, out=shard)
        return out

    def all_gather(self, shard: Array, out: Array | None = None) -> Array:
        """Every rank gets all ranks' shards, joined along axis 0. `shard` may be its own piece of `out`."""
        shard = np.atleast_1d(shard)
        if out is None:
            shape = (self.size * len(shard), *shard.shape[1:])
            out = self.meter.track("transient", np.empty(shape, shard.dtype))
        arrays = flat_input(shard), flat_output(out, self.size * shard.size, shard.dtype)
        self._run("all_gather", describe(shard), self._algorithms.all_gather, *arrays)
        return out

    def all_to_all(self, x: Array) -> Array:
        """Cut x into N equal pieces. Piece i of rank r's result is piece r of rank i's x."""
        x = np.asarray(x)
        check_divisible(x, self.size)
        out = np.empty(x.shape, x.dtype)
        self._run("all_to_all", describe(x), self._algorithms.all_to_all, flat_input(x), out.reshape(-1))
        return out

    def all_to_all_unequal(self, pieces: Sequence[Array]) -> list[Array]:
        """Send pieces[r] to rank r, and return the piece from each rank. Their first axes may differ, or be 0."""
        pieces = [flat_input(piece).reshape(piece.shape) for piece in pieces]
        rows = {f"rows of {piece.shape[1:]} × {piece.dtype}" for piece in pieces}
        if len(pieces) != self.size or len(rows) != 1 or not pieces[0].ndim:
            raise ValueError(f"give {self.size} pieces, one per rank, that differ only in their first axis")
        return self._run("all_to_all", rows.pop(), unequal.all_to_all, self.guard, pieces)

    def shift(self, x: Array) -> Array:
        """One hop round the ring of ranks: send x to the next rank, and return the previous rank's x."""
        if self.size == 1:
            return x
        out = self.meter.track("transient", np.empty(x.shape, x.dtype))
        right, left = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        self._run("shift", describe(x), Link.send_receive, flat_input(x), right, out, left)
        return out

    def broadcast(self, x: Array, root: int = 0) -> Array:
        """Overwrite x with the root's x, and return it."""
        self._check_rank(root)
        flat = flat_input(x) if self.rank == root else flat_output(x, x.size, x.dtype)
        self._run("broadcast", f"{describe(x)}, root {root}", self._algorithms.broadcast, flat, root)
        return x

    def barrier(self) -> None:
        self._run("barrier", "", lambda link: None)  # The guard's agreement is a barrier already.

    def send(self, x: Array, destination: int) -> None:
        """Blocks until `destination` calls `receive`, however small x is, so deadlocks show at any size."""
        self._check_rank(destination, other=True)
        x = flat_input(x)

        def announced(link: Link) -> None:
            self.guard.announce(describe(x), destination)
            link.send(x, destination)

        self._run("send", None, announced)

    def receive(self, out: Array, source: int) -> Array:
        self._check_rank(source, other=True)
        flat = flat_output(out, out.size, out.dtype)

        def expected(link: Link) -> None:
            self.guard.expect(describe(flat), source)
            link.receive(flat, source)

        self._run("receive", None, expected)
        return out

    def start_send(self, message: messages.Message, destination: int) -> None:
        """Returns at once. Leave the message's array as it is until `finish_sends` has returned."""
        self._check_rank(destination, other=True)
        self._run("send_receive", None, self._messages.start_send, self.guard, message, destination)

    def receive_message(self, source: int) -> messages.Message:
        """The next message that `source` sent to this rank, whatever its shape."""
        self._check_rank(source, other=True)
        return self._run("send_receive", None, self._messages.receive, self.guard, source)

    def finish_sends(self) -> None:
        self._run("send_receive", None, self._messages.finish_sends, self.guard)

    def split(self, color: int, key: int = 0) -> "Communicator":
        """A Communicator for the ranks that gave the same color, numbered by key and then by rank."""
        self._run("split", "", lambda link: None)
        group = self._link.mpi_comm.Split(color, key)
        part = Communicator(self.collectives, timeout=self.guard.timeout, mpi_comm=group)
        group.Free()
        part.meter = self.meter  # A rank has one memory and one timeline, however many groups it is in.
        part._link = Link(part._link.mpi_comm, self.meter, part.guard.wait)
        return part

    def alone(self) -> "Communicator":
        """A group of this rank by itself. Unlike `split`, this asks nothing of MPI or of the others."""
        part = self.with_own_counters()
        part.rank, part.size = 0, 1
        part._link = Link(self._self_comm, self.meter, self.guard.wait)
        return part

    def ranks_in(self, world: "Communicator") -> list[int]:
        """The number that each rank of this group has in a larger one."""
        ours, theirs = self._link.mpi_comm.group, world._link.mpi_comm.group
        ranks: list[int] = ours.Translate_ranks(None, theirs)
        ours.Free()
        theirs.Free()
        return ranks

    def add_in_trees_of(self, ranks: int) -> None:
        """From now on, ordered sums first add each run of so many consecutive ranks as a binary tree."""
        self._link.tree_ranks = ranks

    def all_gather_objects(self, value: T) -> list[T]:
        """Every rank's small Python object, in rank order."""
        mine = np.frombuffer(pickle.dumps(value), np.uint8)
        longest = int(self.all_reduce(np.array([len(mine)]), op="max")[0])
        rows = self.all_gather(np.pad(mine, (0, longest - len(mine)))[None])
        return [pickle.loads(row.tobytes()) for row in rows]

    def with_own_counters(self) -> "Communicator":
        """The same group with a separate `traffic`, to keep bookkeeping out of the model's figures."""
        twin = copy.copy(self)
        twin.traffic, twin.axis = defaultdict(Traffic), ""
        return twin

    @contextmanager
    def without_deadline(self) -> Iterator[None]:
        """For waiting on work of unknown length, such as a download. A failed rank is still noticed."""
        timeout, self.guard.timeout = self.guard.timeout, math.inf
        try:
            yield
        finally:
            self.guard.timeout = timeout

    def _run(self, name: str, details: str | None, algorithm: Callable[..., T], *arguments: object) -> T:
        """Agree on the call, unless there are no `details` to compare; then run it, counted and timed."""
        link = self._link
        start, before = time.perf_counter(), link.bytes_sent
        sent: dict[str, Any] = {"axis": self.axis} if self.axis else {}
        with self.meter.span(name, "collective", sent):
            compared = details is not None and self.size > 1
            link.agreement = partial(self.guard.agree, f"{name}({details})") if compared else None
            if self.collectives != "ordered":  # Those begin with an exchange, which the agreement joins.
                link.agree([])
            result = algorithm(link, *arguments)
            link.agree([])  # A barrier makes no exchange.
            sent["bytes"] = link.bytes_sent - before
        traffic = self.traffic[name]
        traffic.calls += 1
        traffic.bytes_sent += sent["bytes"]
        traffic.seconds += time.perf_counter() - start
        return result

    def _check_rank(self, rank: int, *, other: bool = False) -> None:
        if not 0 <= rank < self.size or (other and rank == self.rank):
            raise ValueError(f"rank {self.rank} of {self.size} cannot address rank {rank}")


def _operation(name: str) -> np.ufunc:
    if name not in _OPERATIONS:
        raise ValueError(f"op must be one of {', '.join(_OPERATIONS)}, not {name!r}")
    return _OPERATIONS[name]

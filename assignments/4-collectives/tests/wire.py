"""Run the ring's functions on a link that is watched, and check their values."""

from collections import Counter

import numpy as np

from harness.checks import expect, expect_close, random, remember
from minitrain.comm import ring

LENGTHS = (12, 13, 2, 0)  # Equal pieces, unequal ones, on 3 or 4 ranks some empty ones, and only empty ones.
LIBRARY = "the library did the work. Use only the link's send, receive and send_receive."
LENGTH_TAG = 99


class Watched:
    """Stands in for MPI's communicator. It allows messages only, and tells each receiver their length."""

    def __init__(self, link, function):
        self._mpi, self._wait, self._function = link.mpi_comm, link.wait, function
        self._announced = []
        self.rank, self.size = link.rank, link.size
        self.bytes_to = Counter()
        self.bytes_received = 0

    def Isend(self, buffer, destination, tag):
        self.bytes_to[destination] += buffer.nbytes
        length = np.array([buffer.nbytes])
        self._announced.append((length, self._mpi.Isend(length, destination, LENGTH_TAG)))
        # MPI buffers small messages, which hides deadlocks until the model grows. This send never does.
        return self._mpi.Issend(buffer, destination, tag)

    def Irecv(self, buffer, source, tag):
        length = np.zeros(1, int)
        self._wait([self._mpi.Irecv(length, source, LENGTH_TAG)])
        expect(
            length[0] == buffer.nbytes,
            f"In {self._function}, rank {source} sent {length[0]} bytes, but the buffer for them has {buffer.nbytes}.",
            remember(
                "a receive buffer must have the length and dtype of the piece that is coming, and pieces differ."
            ),
        )
        self.bytes_received += buffer.nbytes
        return self._mpi.Irecv(buffer, source, tag)

    def __getattr__(self, name):
        expect(False, f"{self._function} called MPI's {name}.", LIBRARY)


def call(comm, function, *arguments):
    link, mpi_comm = comm._link, comm._link.mpi_comm
    watched = link.mpi_comm = Watched(link, function.__name__)
    comm._run(function.__name__, "", function, *arguments)
    link.mpi_comm = mpi_comm
    return watched


def check_came_by_link(watched, needed):
    """For a right result, which took at least `needed` bytes from other ranks."""
    problem = f"The result is right, but only {watched.bytes_received} bytes came over the link."
    expect(watched.size == 1 or watched.bytes_received >= needed, problem, LIBRARY)


def everyones(comm, length, dtype=np.float64):
    """Row r is rank r's array."""
    return (100 * random("x", length).normal(size=(comm.size, length))).astype(dtype)


def my_piece(comm, array):
    return comm._link.pieces(array)[comm.rank]


def check_broadcast(comm, length, root, dtype=np.float64):
    rows = everyones(comm, length, dtype)
    x = rows[comm.rank].copy()
    watched = call(comm, ring.broadcast, x, root)
    suspects = {"the root is not always rank 0.": rows[0], "nothing was received into x.": rows[comm.rank]}
    likely = "a rank passed x on before it had received it."
    expect_close(f"x from root {root}", x, rows[root], likely, suspects=suspects)
    check_came_by_link(watched, x.nbytes * (comm.rank != root))
    return watched


def check_all_gather(comm, length, in_place=False, dtype=np.float64):
    want, out = everyones(comm, length, dtype)[0], np.full(length, np.nan, dtype)
    shard = my_piece(comm, out) if in_place else my_piece(comm, want).copy()
    shard[...] = my_piece(comm, want)
    watched = call(comm, ring.all_gather, shard, out)
    expect_close(
        "The rank's own piece of `out`", my_piece(comm, out), my_piece(comm, want), "it was not copied in."
    )
    likely = "a hop is missing, or a rank passes on another piece than the one that it received last."
    expect_close(f"`out` of {length} elements", out, want, likely)
    expect_close("`shard` afterwards", shard, my_piece(comm, want), "it was used as a receive buffer.")
    check_came_by_link(watched, out.nbytes - shard.nbytes)
    return watched


def check_reduce_scatter(comm, length, combine=np.add, dtype=np.float64, in_place=False):
    rows = everyones(comm, length, dtype)
    x = rows[comm.rank].copy()
    shard = my_piece(comm, x) if in_place else np.ones_like(my_piece(comm, x))
    watched = call(comm, ring.reduce_scatter, x, shard, combine)
    pieces = comm._link.pieces(combine.reduce(rows))
    suspects = {
        f"this is the result for piece {p}: the hops are off by some.": v for p, v in enumerate(pieces)
    }
    suspects["it added, instead of calling `combine`."] = my_piece(comm, rows.sum(axis=0))
    likely = "some rank's piece is missing or counted twice, or the result was not written into `shard`."
    what = f"`shard` of {length} × {x.dtype} under np.{combine.__name__}"
    expect_close(what, shard, pieces[comm.rank], likely, suspects=suspects)
    check_came_by_link(watched, shard.nbytes)
    if not in_place:
        expect_close("x afterwards", x, rows[comm.rank], "the partial sums were made inside the caller's x.")
    return watched


def check_all_reduce(comm, length, combine=np.add, in_place=False, dtype=np.float64):
    rows = everyones(comm, length, dtype)
    x = rows[comm.rank].copy()
    out = x if in_place else np.full(length, np.nan, dtype)
    watched = call(comm, ring.all_reduce, x, out, combine)
    suspects = {"this is the mean. Collectives only combine.": rows.mean(axis=0)}
    likely = "the pieces were reduced but not gathered, or are assumed to be equally long."
    expect_close(f"`out` of {length} elements", out, combine.reduce(rows), likely, suspects=suspects)
    check_came_by_link(watched, out.nbytes)
    if not in_place:
        expect_close("x afterwards", x, rows[comm.rank], "the result was made inside the caller's x.")
    return watched

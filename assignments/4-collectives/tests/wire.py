"""Run the ring's functions on a link that is watched, and check their values."""

from collections import Counter

import numpy as np

from harness.checks import expect_close, random
from minitrain.comm import ring

LENGTHS = (12, 13, 2)  # Equal pieces, unequal ones, and on 3 or 4 ranks some empty ones.


class Watched:
    """Stands in for MPI's communicator, and notes what it is asked for."""

    def __init__(self, mpi_comm):
        self.mpi_comm = mpi_comm
        self.bytes_to = Counter()
        self.other_calls = set()

    def Isend(self, buffer, destination, tag):
        self.bytes_to[destination] += buffer.nbytes
        # MPI buffers small messages, which hides deadlocks until the model grows. This send never does.
        return self.mpi_comm.Issend(buffer, destination, tag)

    def __getattr__(self, name):
        if name not in ("Irecv", "rank", "size"):
            self.other_calls.add(name)
        return getattr(self.mpi_comm, name)


def call(comm, function, *arguments):
    link = comm._link
    watched = link.mpi_comm = Watched(link.mpi_comm)
    comm._run(function.__name__, "", function, *arguments)
    link.mpi_comm = watched.mpi_comm
    return watched


def everyones(comm, length, dtype=np.float64):
    """Row r is rank r's array."""
    return (100 * random("x", length).normal(size=(comm.size, length))).astype(dtype)


def my_piece(comm, array):
    return comm._link.pieces(array)[comm.rank]


def check_broadcast(comm, length, root):
    rows = everyones(comm, length)
    x = rows[comm.rank].copy()
    watched = call(comm, ring.broadcast, x, root)
    suspects = {"the root is not always rank 0.": rows[0], "nothing was received into x.": rows[comm.rank]}
    likely = "a rank passed x on before it had received it."
    expect_close(f"x from root {root}", x, rows[root], likely, suspects=suspects)
    return watched


def check_all_gather(comm, length, in_place=False):
    want, out = everyones(comm, length)[0], np.full(length, np.nan)
    shard = my_piece(comm, out) if in_place else my_piece(comm, want).copy()
    shard[...] = my_piece(comm, want)
    watched = call(comm, ring.all_gather, shard, out)
    expect_close(
        "The rank's own piece of `out`", my_piece(comm, out), my_piece(comm, want), "it was not copied in."
    )
    likely = "a hop is missing, or a rank passes on another piece than the one that it received last."
    expect_close(f"`out` of {length} elements", out, want, likely)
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
    if not in_place:
        expect_close("x afterwards", x, rows[comm.rank], "the partial sums were made inside the caller's x.")
    return watched


def check_all_reduce(comm, length, combine=np.add, in_place=False):
    rows = everyones(comm, length)
    x = rows[comm.rank].copy()
    out = x if in_place else np.full(length, np.nan)
    watched = call(comm, ring.all_reduce, x, out, combine)
    suspects = {"this is the mean. Collectives only combine.": rows.mean(axis=0)}
    likely = "the pieces were reduced but not gathered, or are assumed to be equally long."
    expect_close(f"`out` of {length} elements", out, combine.reduce(rows), likely, suspects=suspects)
    if not in_place:
        expect_close("x afterwards", x, rows[comm.rank], "the result was made inside the caller's x.")
    return watched

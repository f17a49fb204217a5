"""The MPI library's own collectives, which choose their algorithm and their order of addition themselves.

Their traffic cannot be seen from here, so it is counted as the least that the operation needs.
What a library may not manage, a 16-bit sum or a very long array, goes to the ordered variant.
"""

import numpy as np
from mpi4py import MPI

from minitrain import machine
from minitrain.comm import ordered
from minitrain.comm.link import Link, as_bytes
from minitrain.nn.arrays import Array
from minitrain.nn.kernels.half import is_half

_OPERATIONS: dict[np.ufunc, MPI.Op] = {np.add: MPI.SUM, np.maximum: MPI.MAX, np.minimum: MPI.MIN}


def _others_share(link: Link, array: Array) -> int:
    return array.nbytes * (link.size - 1) // link.size


def _too_long(array: Array) -> bool:
    return array.nbytes > machine.LONGEST_MESSAGE


def reduce_scatter(link: Link, x: Array, shard: Array, combine: np.ufunc) -> None:
    if is_half(x.dtype) or _too_long(x):
        return ordered.reduce_scatter(link, x, shard, combine)
    result = link.scratch(len(shard), x.dtype)  # MPI forbids an output that overlaps the input.
    link.wait([link.mpi_comm.Ireduce_scatter_block(x, result, _OPERATIONS[combine])])
    shard[...] = result
    link.bytes_sent += _others_share(link, x)


def all_gather(link: Link, shard: Array, out: Array) -> None:
    if _too_long(out):
        return ordered.all_gather(link, shard, out)
    link.pieces(out)[link.rank][...] = shard
    link.wait([link.mpi_comm.Iallgather(MPI.IN_PLACE, as_bytes(out))])
    link.bytes_sent += _others_share(link, out)


def all_reduce(link: Link, x: Array, out: Array, combine: np.ufunc) -> None:
    if is_half(x.dtype) or _too_long(x):
        return ordered.all_reduce(link, x, out, combine)
    out[...] = x
    link.wait([link.mpi_comm.Iallreduce(MPI.IN_PLACE, out, _OPERATIONS[combine])])
    link.bytes_sent += 2 * _others_share(link, x)


def all_to_all(link: Link, x: Array, out: Array) -> None:
    if _too_long(x):
        return ordered.all_to_all(link, x, out)
    link.wait([link.mpi_comm.Ialltoall(as_bytes(x), as_bytes(out))])
    link.bytes_sent += _others_share(link, x)


def broadcast(link: Link, x: Array, root: int) -> None:
    if _too_long(x):
        return ordered.broadcast(link, x, root)
    link.wait([link.mpi_comm.Ibcast(as_bytes(x), root)])
    if link.rank == root:
        link.bytes_sent += x.nbytes * (link.size - 1)

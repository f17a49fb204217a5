"""Ring collectives, written on send and receive: but for all-to-all, a rank talks only to its neighbours.

Each piece is summed in a different order, which also changes with N, so the last bits differ from those
of the ordered variant.
"""

import numpy as np

from minitrain.comm.link import Link
from minitrain.nn.arrays import Array


def reduce_scatter(link: Link, x: Array, shard: Array, combine: np.ufunc) -> None:
    """Fill `shard` with piece `link.rank` of the ranks' x combined, in N − 1 hops; x is left as it is.

    Piece p starts at rank p + 1 and travels to the right. Each rank combines its own piece p with it, so
    that it arrives at rank p complete. The pieces are `link.pieces(x)`, and may differ in length.
    """
    right, left = (link.rank + 1) % link.size, (link.rank - 1) % link.size
    pieces = link.pieces(x)
    partial = pieces[left]
    for hop in range(1, link.size):
        own = pieces[(left - hop) % link.size]
        received = link.scratch(len(own), x.dtype)
        link.send_receive(partial, right, received, left)
        partial = combine(received, own, out=received)
    shard[...] = partial


def all_gather(link: Link, shard: Array, out: Array) -> None:
    """Fill piece r of `out` with rank r's shard: for N − 1 hops, pass on the piece that came last."""
    right, left = (link.rank + 1) % link.size, (link.rank - 1) % link.size
    pieces = link.pieces(out)
    pieces[link.rank][...] = shard
    for hop in range(link.size - 1):
        link.send_receive(
            pieces[(link.rank - hop) % link.size], right, pieces[(left - hop) % link.size], left
        )


def all_reduce(link: Link, x: Array, out: Array, combine: np.ufunc) -> None:
    """Fill `out`, which may be x itself, with the ranks' x combined, sending 2(N − 1)/N of x per rank."""
    shard = link.pieces(out)[link.rank]
    reduce_scatter(link, x, shard, combine)
    all_gather(link, shard, out)


def all_to_all(link: Link, x: Array, out: Array) -> None:
    """Fill piece r of `out` with piece `link.rank` of rank r's x.

    In round d, send to the rank d places to the right, and hear from the one d places to the left.
    """
    outgoing, incoming = link.pieces(x), link.pieces(out)
    incoming[link.rank][...] = outgoing[link.rank]
    for distance in range(1, link.size):
        right, left = (link.rank + distance) % link.size, (link.rank - distance) % link.size
        link.send_receive(outgoing[right], right, incoming[left], left)


def broadcast(link: Link, x: Array, root: int) -> None:
    """Overwrite x with the root's, which is handed along the ring and stops just before the root."""
    right, left = (link.rank + 1) % link.size, (link.rank - 1) % link.size
    if link.rank != root:
        link.receive(x, left)
    if right != root:
        link.send(x, right)

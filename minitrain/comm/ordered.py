"""Collectives whose sums do not depend on the MPI library: exchange the pieces, then add in rank order.

Floating-point addition is not associative, so the order is part of the result. These send the same bytes
as a ring does. In all three variants the arrays are flat, and a shard may be a view of its own piece.
"""

import numpy as np

from minitrain.comm.link import Link
from minitrain.nn.arrays import Array


def reduce_scatter(link: Link, x: Array, shard: Array, combine: np.ufunc, accumulate: bool = False) -> None:
    """shard = ((piece₀ + piece₁) + piece₂) + …, where pieceᵢ is this rank's piece of rank i's x.

    With `accumulate` the sum starts from the shard's present value, so that several calls in a row add
    their pieces in one unbroken order.
    """
    outgoing = link.pieces(x)
    incoming = {rank: link.scratch(len(shard), x.dtype) for rank in link.others()}
    link.exchange(
        sends=[(outgoing[rank], rank) for rank in incoming],
        receives=[(piece, rank) for rank, piece in incoming.items()],
    )
    terms = [incoming.get(rank, outgoing[rank]) for rank in range(link.size)]
    if (run := link.tree_ranks) > 1:
        terms = [_tree(terms[first : first + run], combine) for first in range(0, link.size, run)]
    total = shard if accumulate else terms.pop(0)
    for term in terms[:-1]:
        # Partial sums stay out of a shard that may be one of the terms still to come.
        total = combine(total, term, out=shard if accumulate else incoming[0 if link.rank else 1])
    if terms:
        combine(total, terms[-1], out=shard)
    else:  # A group of one.
        shard[...] = total


def all_gather(link: Link, shard: Array, out: Array) -> None:
    """Send this rank's shard straight to every other rank."""
    pieces, others = link.pieces(out), link.others()
    link.exchange([(shard, rank) for rank in others], [(pieces[rank], rank) for rank in others])
    pieces[link.rank][...] = shard


def all_reduce(link: Link, x: Array, out: Array, combine: np.ufunc) -> None:
    """Each rank sums one piece, and then shares it."""
    shard = link.pieces(out)[link.rank]
    reduce_scatter(link, x, shard, combine)
    all_gather(link, shard, out)


def all_to_all(link: Link, x: Array, out: Array) -> None:
    outgoing, incoming, others = link.pieces(x), link.pieces(out), link.others()
    link.exchange([(outgoing[rank], rank) for rank in others], [(incoming[rank], rank) for rank in others])
    incoming[link.rank][...] = outgoing[link.rank]


def broadcast(link: Link, x: Array, root: int) -> None:
    if link.rank == root:
        link.exchange([(x, rank) for rank in link.others()], [])
    else:
        link.receive(x, root)


def _tree(terms: list[Array], combine: np.ufunc) -> Array:
    """The first half's sum plus the second half's: the order in which context parallelism adds its blocks."""
    middle = len(terms) // 2
    return combine(_tree(terms[:middle], combine), _tree(terms[middle:], combine)) if middle else terms[0]

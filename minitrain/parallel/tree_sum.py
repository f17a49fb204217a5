"""A sum of S slices' terms whose bits do not depend on how many ranks hold them.

The order is a fixed tree: sum(lo, hi) = sum(lo, mid) + sum(mid, hi), with mid = (lo + hi) // 2.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array

Span = tuple[int, int]


def tree_sum(terms: Sequence[Array], group: Communicator) -> Array:
    """Σ over all ranks' terms, on every rank. Each gives those of its S/T consecutive slices.

    A rank adds up the largest subtrees that it holds whole. The rest is an all-reduce taken apart: each rank gets
    one piece of every subtree, finishes the tree for that piece, and shares it. Where each rank's slices are one
    subtree, as on 2, 4 or 8 ranks or with one slice per rank, that sends what an all-reduce does.
    """

    def total(span: Span, known: dict[Span, Array]) -> Array:
        if span in known:
            return known[span]
        left, right = _halves(span)
        both: Array = total(left, known) + total(right, known)
        return both

    each, root = len(terms), (0, len(terms) * group.size)
    first = group.rank * each
    leaves = {(first + number, first + number + 1): term for number, term in enumerate(terms)}
    if group.size == 1:
        return total(root, leaves)

    spans = subtrees_by_rank(root[1], group.size)
    size, piece = terms[0].size, -(-terms[0].size // group.size)
    outgoing = np.zeros((max(map(len, spans)), group.size * piece), terms[0].dtype)
    for row, span in zip(outgoing, spans[group.rank], strict=False):
        row[:size] = total(span, leaves).reshape(-1)
    incoming = group.all_to_all(outgoing.reshape(-1, group.size, piece).swapaxes(0, 1))
    pieces = {span: incoming[rank, row] for rank in range(group.size) for row, span in enumerate(spans[rank])}
    whole = group.all_gather(total(root, pieces), out=np.empty(group.size * piece, terms[0].dtype))
    return whole[:size].reshape(terms[0].shape)


def local_tree_sum(terms: Sequence[Array]) -> Array:
    """The same tree, over terms that are all on this rank."""
    middle = len(terms) // 2
    return local_tree_sum(terms[:middle]) + local_tree_sum(terms[middle:]) if middle else terms[0]


def subtrees_by_rank(slices: int, ranks: int) -> list[list[Span]]:
    """For each rank, from left to right, the (lo, hi) of the largest subtrees that lie within its slices."""

    def within(span: Span, start: int, stop: int) -> Iterator[Span]:
        if start <= span[0] and span[1] <= stop:
            yield span
        elif span[0] < stop and start < span[1]:
            for half in _halves(span):
                yield from within(half, start, stop)

    each = slices // ranks
    return [list(within((0, slices), rank * each, (rank + 1) * each)) for rank in range(ranks)]


def _halves(span: Span) -> tuple[Span, Span]:
    middle = sum(span) // 2
    return (span[0], middle), (middle, span[1])

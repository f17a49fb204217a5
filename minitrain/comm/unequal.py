"""An all-to-all whose pieces differ in length, as when each token travels to the expert that it chose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from minitrain.comm.link import Link
from minitrain.nn.arrays import Array

if TYPE_CHECKING:
    from minitrain.comm.supervision.guard import Guard


def all_to_all(link: Link, guard: "Guard", pieces: Sequence[Array]) -> list[Array]:
    """A receiver must know how much to expect, so the lengths go first and the rows after them."""
    others, own = link.others(), pieces[link.rank]
    lengths = np.array([[len(piece)] for piece in pieces])
    expected = lengths.copy()
    with as_bookkeeping(link, guard):
        link.exchange([(lengths[rank], rank) for rank in others], [(expected[rank], rank) for rank in others])

    received = [np.empty((length, *own.shape[1:]), own.dtype) for (length,) in expected]
    received[link.rank][...] = own
    link.exchange(
        [(pieces[rank], rank) for rank in others if pieces[rank].size],
        [(received[rank], rank) for rank in others if received[rank].size],
    )
    return received


@contextmanager
def as_bookkeeping(link: Link, guard: "Guard") -> Iterator[None]:
    """What is sent inside does not count as the model's traffic."""
    before = link.bytes_sent
    yield
    guard.bytes_sent += link.bytes_sent - before
    link.bytes_sent = before

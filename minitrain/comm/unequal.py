"""An all-to-all whose pieces differ in length, as when each token travels to the expert that it chose."""

from collections.abc import Sequence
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
    link.exchange([(lengths[rank], rank) for rank in others], [(expected[rank], rank) for rank in others])
    link.bytes_sent -= lengths[others].nbytes  # They count as bookkeeping, and not as the model's traffic.
    guard.bytes_sent += lengths[others].nbytes

    received = [np.empty((length, *own.shape[1:]), own.dtype) for (length,) in expected]
    received[link.rank][...] = own
    link.exchange(
        [(pieces[rank], rank) for rank in others if pieces[rank].size],
        [(received[rank], rank) for rank in others if received[rank].size],
    )
    return received

"""How a tensor is cut into S slices along one axis, and which of them a tensor-parallel rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array
from minitrain.nn.parameter import Parameter


@dataclass(frozen=True)
class Slicing:
    """Rank t of `ranks` holds `each` consecutive slices. A plan that never runs needs no `comm`.

    An axis of several `parts`, such as [Q | K | V], is cut so that every slice has its share of each part.
    """

    slices: int
    ranks: int = 1
    comm: Communicator | None = None

    def __deepcopy__(self, memo: object) -> "Slicing":
        """A copy of a layer stays on the same ranks."""
        return self

    @property
    def each(self) -> int:
        return self.slices // self.ranks

    @property
    def group(self) -> Communicator:
        assert self.comm is not None
        return self.comm

    @property
    def rank(self) -> int:
        return self.comm.rank if self.comm else 0

    def own(self, whole: Array, axis: int = -1, parts: int = 1) -> Array:
        """This rank's share of a whole tensor."""
        return cut(whole, self.ranks, axis, parts)[self.rank]

    def gather(self, share: Array, axis: int = -1, parts: int = 1, comm: Communicator | None = None) -> Array:
        """The whole tensor from every rank's share. Collective."""
        if self.ranks == 1:
            return share
        shares = (comm or self.group).all_gather(share, out=np.empty((self.ranks, *share.shape), share.dtype))
        return joined(list(shares), axis, parts)


def cut(x: Array, count: int, axis: int = -1, parts: int = 1) -> list[Array]:
    """`count` equal slices, each contiguous, so that BLAS sees the same operand wherever the slice lives."""
    if count == 1:
        return [np.ascontiguousarray(x)]
    pieces = np.split(x, parts * count, axis)
    return [np.ascontiguousarray(np.concatenate(pieces[first::count], axis)) for first in range(count)]


def joined(slices: Sequence[Array], axis: int = -1, parts: int = 1) -> Array:
    """The inverse of `cut`."""
    if len(slices) == 1:
        return slices[0]
    by_part = zip(*(np.split(piece, parts, axis) for piece in slices), strict=True)
    return np.concatenate([piece for part in by_part for piece in part], axis)


class SplitParameter(Parameter):
    """This rank's share of `whole`, which is made, saved and loaded in one piece.

    An axis that does not divide into the slices, as a vocabulary may not, is padded with zeros at its end.
    """

    def __init__(self, whole: Parameter, slicing: Slicing, axis: int, parts: int = 1) -> None:
        shape = list(whole.shape)
        self.padding = -shape[axis] % slicing.slices
        shape[axis] = (shape[axis] + self.padding) // slicing.ranks
        super().__init__(shape, whole.init, frozen=whole.frozen, decay=whole.decay)
        self.name, self.whole, self.slicing, self.axis, self.parts = whole.name, whole, slicing, axis, parts

    def share_of(self, tensor: Array) -> Array:
        widths = [(0, self.padding * (axis == self.axis)) for axis in range(tensor.ndim)]
        return self.slicing.own(np.pad(tensor, widths) if self.padding else tensor, self.axis, self.parts)

    def whole_of(self, share: Array, comm: Communicator) -> Array:
        """Collective."""
        padded = self.slicing.gather(share, self.axis, self.parts, comm)
        return np.ascontiguousarray(padded[tuple(slice(length) for length in self.whole.shape)])

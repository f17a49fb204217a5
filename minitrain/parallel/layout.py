"""Where each parameter lies in a flat buffer, and which part of the buffer each rank owns."""

from collections.abc import Iterator, Sequence

from minitrain.nn.arrays import Array
from minitrain.nn.parameter import Parameter


class FlatLayout:
    """Parameters end to end, then zeros up to `size`, so that the buffer cuts into `ranks` equal shards.

    Shard boundaries ignore parameter boundaries: a shard may hold the end of one tensor and the start of
    the next, or nothing but padding.
    """

    def __init__(self, parameters: Sequence[Parameter], ranks: int) -> None:
        self.parameters = list(parameters)
        self.spans: list[slice] = []
        end = 0
        for parameter in parameters:
            self.spans.append(slice(end, end + parameter.size))
            end += parameter.size
        self.size = padded_size(end, ranks)
        self.shard_size = self.size // ranks

    def shard(self, rank: int) -> slice:
        """The part of the buffer that `rank` owns."""
        return slice(rank * self.shard_size, (rank + 1) * self.shard_size)

    def views(self, flat: Array) -> list[Array]:
        """Each parameter's part of `flat`, in its own shape. They are views, not copies."""
        return [flat[span].reshape(p.shape) for p, span in zip(self.parameters, self.spans, strict=True)]

    def overlaps(self, part: slice) -> Iterator[tuple[Parameter, slice]]:
        """The parameters that reach into `part`, each with the positions in the buffer that both cover."""
        for parameter, span in zip(self.parameters, self.spans, strict=True):
            start, stop = max(span.start, part.start), min(span.stop, part.stop)
            if start < stop:
                yield parameter, slice(start, stop)


def padded_size(size: int, ranks: int) -> int:
    """The smallest multiple of `ranks` that is at least `size`."""
    return -(-size // ranks) * ranks

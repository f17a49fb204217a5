"""Hide communication behind compute, without touching the ZeRO stages or a single bit.

Each is handed a stand-in for its Communicator that runs collectives on a second thread, in the
order they were asked for. BLAS and MPI both release the GIL, so the two threads really do run together.
Nobody reads a reduction's result before the backward pass ends, so it need not be waited for; and when
ZeRO-3 gathers one unit, the next unit's gather is started behind it. The price is up to two more units'
buffers alive at a time.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

import numpy as np

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.parallel.sharded_model import ShardedModel, with_inner
from minitrain.parallel.unit import Unit
from minitrain.parallel.zero_stage import ZeroStage

_MOST_IN_FLIGHT = 2  # Each may be keeping a whole unit's gradient alive.


class Background:
    """The collectives that the ZeRO stages use. One that is given an `out` returns before it has finished."""

    def __init__(self, comm: Communicator) -> None:
        self.rank = comm.rank
        self._comm = comm
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="minitrain overlap")
        self._in_flight: deque[Future[Array]] = deque()
        self._upcoming: deque[Array] = deque()
        self._prefetched: Future[Array] | None = None

    def all_reduce(self, x: Array, out: Array) -> None:
        self._defer(self._comm.all_reduce, x, out)

    def reduce_scatter(self, x: Array, out: Array, *, accumulate: bool = False) -> None:
        self._defer(self._comm.reduce_scatter, x, out, accumulate=accumulate)

    def all_gather(self, shard: Array, out: Array | None = None) -> Array:
        if out is not None:
            self._defer(self._comm.all_gather, shard, out)
            return out
        if self._upcoming.popleft() is not shard:
            raise RuntimeError("units were gathered in another order than announced")
        gather = self._prefetched or self._submit(self._comm.all_gather, shard)
        self._prefetched = self._submit(self._comm.all_gather, self._upcoming[0]) if self._upcoming else None
        return gather.result()

    def announce(self, units: Iterable[ZeroStage]) -> None:
        """The order in which the coming pass visits the units, in case it gathers them."""
        self._upcoming = deque(unit.parameters for unit in units)

    def finish(self, leave: int = 0) -> None:
        while len(self._in_flight) > leave:
            self._in_flight.popleft().result()

    def _defer(self, collective: Callable[..., Array], *arguments: Any, **options: Any) -> None:
        self._in_flight.append(self._submit(collective, *arguments, **options))
        self.finish(leave=_MOST_IN_FLIGHT)

    def _submit(self, collective: Callable[..., Array], *arguments: Any, **options: Any) -> Future[Array]:
        """Each thread has its own rules for overflow, and a sum is to follow those of whoever asked for it."""
        return self._thread.submit(np.errstate(**np.geterr())(collective), *arguments, **options)


class OverlappedModel(ShardedModel):
    """Each method returns with nothing in flight, so the rest of a step may use the Communicator freely."""

    def __init__(self, units: Sequence[Unit], stage: str, comm: Communicator, exact: bool = False) -> None:
        self._background = Background(comm)
        super().__init__(units, stage, cast(Communicator, self._background), exact)

    def forward(self, x: Array | None, context: Context) -> tuple[Array | None, list[Cache]]:
        self._background.announce(self.all_units)
        return super().forward(x, context)

    def backward(self, dy: Array | None, caches: list[Cache], *, last: bool) -> Array | None:
        self._background.announce(inner for unit in reversed(self.units) for inner in with_inner(unit))
        dx = super().backward(dy, caches, last=last)
        self._background.finish()
        return dx

    def before_update(self, *, after_last: bool) -> None:
        super().before_update(after_last=after_last)
        self._background.finish()

    def after_update(self) -> None:
        super().after_update()
        self._background.finish()

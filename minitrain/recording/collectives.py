"""Record what each rank gives to a collective, and what it gets. One process has none to compare these with, but
the ranks' records must fit together; check/deliveries.py sees to that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minitrain.comm import Communicator
from minitrain.comm.messages import Message
from minitrain.nn.arrays import Array
from minitrain.nn.checks.wrapping import Wrapping
from minitrain.recording.fingerprint import Fingerprint, fingerprint

_WRAPPED = (
    *("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "all_to_all_unequal", "shift", "broadcast"),
    *("start_send", "receive_message", "with_own_counters"),
)
_ROW = 1024  # A long buffer is read as rows, so that its keys stay small.

ByRank = dict[int, Fingerprint]


class CollectiveRecorder:
    """Each method stands around the Communicator's of the same name. `note` takes the fields of a `Collective`."""

    def __init__(
        self, group: Communicator, name: str, world: Communicator, note: Callable[..., None]
    ) -> None:
        self._group, self._name, self._note = group, name, note
        self._members = group.ranks_in(world)

    def attach(self, wrapping: Wrapping) -> None:
        for name in _WRAPPED:
            wrapping.wrap(self._group, name, getattr(self, name))

    def all_reduce(self, call: Any, x: Array, out: Array | None = None, *, op: str = "sum") -> Any:
        gave = self._to_all(x)
        result = call(x, out, op=op)
        self._reduced("all_reduce", gave, _flat(result), op, result)
        return result

    def reduce_scatter(
        self, call: Any, x: Array, out: Array | None = None, *, op: str = "sum", accumulate: bool = False
    ) -> Any:
        gave, before = self._pieces(x), _flat(out if accumulate else None)
        result = call(x, out, op=op, accumulate=accumulate)
        self._reduced("reduce_scatter", gave, _flat(result) + before.times(-1), op, result)
        return result

    def all_gather(self, call: Any, shard: Array, out: Array | None = None) -> Any:
        gave = self._to_all(shard)
        result = call(shard, out)
        self._moved("all_gather", gave, self._pieces(result))
        return result

    def all_to_all(self, call: Any, x: Array) -> Any:
        gave = self._pieces(x)
        result = call(x)
        self._moved("all_to_all", gave, self._pieces(result))
        return result

    def all_to_all_unequal(self, call: Any, pieces: Sequence[Array]) -> Any:
        gave = dict(enumerate(map(_flat, pieces)))
        result = call(pieces)
        self._moved("all_to_all", gave, dict(enumerate(map(_flat, result))))
        return result

    def shift(self, call: Any, x: Array) -> Any:
        rank, size = self._group.rank, self._group.size
        gave = {(rank + 1) % size: _flat(x)}
        result = call(x)
        self._moved("shift", gave, {(rank - 1) % size: _flat(result)})
        return result

    def broadcast(self, call: Any, x: Array, root: int = 0) -> Any:
        gave = self._to_all(x) if self._group.rank == root else {}
        result = call(x, root)
        self._moved("broadcast", gave, {root: _flat(result)})
        return result

    def start_send(self, call: Any, message: Message, destination: int) -> None:
        self._moved("send_receive", {destination: _flat(message.array)}, {})
        call(message, destination)

    def receive_message(self, call: Any, source: int) -> Any:
        message = call(source)
        self._moved("send_receive", {}, {source: _flat(message.array)})
        return message

    def with_own_counters(self, call: Any) -> Any:
        """The twin is a copy, so it would go on calling the original's methods."""
        twin = call()
        for name in _WRAPPED:
            del vars(twin)[name]
        return twin

    def _to_all(self, x: Array) -> ByRank:
        return dict.fromkeys(range(self._group.size), _flat(x))

    def _pieces(self, x: Array) -> ByRank:
        return dict(enumerate(map(_flat, np.array_split(np.ravel(x), self._group.size))))

    def _reduced(self, name: str, gave: ByRank, got: Fingerprint, op: str, result: Array) -> None:
        one = np.ones((), np.float64 if result.dtype.kind in "iub" else result.dtype)
        epsilon = np.nextafter(one, one + one) - one  # np.finfo does not know bfloat16.
        self._moved(name, gave, {self._group.rank: got}, op=op, epsilon=float(epsilon))

    def _moved(self, name: str, gave: ByRank, got: ByRank, **reduction: Any) -> None:
        gave, got = ({self._members[rank]: each for rank, each in side.items()} for side in (gave, got))
        self._note(name=name, group=self._name, gave=gave, got=got, **reduction)


def _flat(x: Array | None) -> Fingerprint:
    if x is None or not np.size(x):
        return Fingerprint()
    rows = np.zeros((-(-np.size(x) // _ROW), _ROW), np.asarray(x).dtype)
    rows.reshape(-1)[: np.size(x)] = np.ravel(x)
    return fingerprint(rows)

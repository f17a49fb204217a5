"""Set a recording beside the one that it should equal, tensor by tensor."""

import math
from collections import defaultdict
from dataclasses import dataclass

from minitrain.recording.entries import PASSES, Entry, Key, Recording
from minitrain.recording.fingerprint import Fingerprint

_WEIGHTS = ("weights", "updated weights", "running average")
# A gradient that is truly zero is all rounding. So nothing counts as smaller than this share of the largest alike.
_FLOOR = 1e-3


@dataclass(frozen=True)
class Pair:
    found: Entry
    expected: Fingerprint
    error: float  # An estimate of ‖found − expected‖ / ‖expected‖.
    differs: bool

    @property
    def key(self) -> Key:
        return self.found.key


def paired(found: Recording, expected: Recording, tolerance: float = 0.0) -> list[Pair]:
    """In the order of computing, so that causes come before effects. Tolerance 0 asks for equal bits."""
    theirs = {key: entries[0].fingerprint for key, entries in expected.by_key().items()}
    largest: dict[tuple[int, str], float] = defaultdict(float)
    for key, each in theirs.items():
        if math.isfinite(each.norm):
            largest[key.step, key.what] = max(largest[key.step, key.what], each.norm)
    pairs, ours = [], found.by_key()
    for key in _in_order(expected.by_key()):
        for entry in ours.get(key, ()):
            a, b, error = entry.fingerprint, theirs[key], 0.0
            if a.bits != b.bits:
                error = a.distance(b) / (max(b.norm, _FLOOR * largest[key.step, key.what]) or a.norm or 1)
                error = math.inf if math.isnan(error) else error
            both_overflow = not math.isfinite(a.norm) and not math.isfinite(b.norm)
            differs = error > tolerance and not both_overflow if tolerance else a.bits != b.bits
            pairs.append(Pair(entry, b, error, differs))
    return pairs


def first_drift(recording: Recording) -> list[Entry]:
    """The replicas of the first weights that are not equal on all ranks that hold them, if there are any."""
    by_key = recording.by_key()
    replicas: dict[Key, list[Entry]] = defaultdict(list)
    for key in _in_order(by_key):
        if key.what in _WEIGHTS:
            replicas[key._replace(micro_batch=None)] += by_key[key]
    for entries in replicas.values():
        if len({entry.fingerprint.bits for entry in entries}) > 1:
            return entries
    return []


def added_up(recording: Recording) -> Recording:
    """The recording as if the batch had not been cut into micro-batches, blocks or slices."""
    totals: dict[Key, Fingerprint] = defaultdict(Fingerprint)
    orders: dict[Key, int] = {}
    for key, (entry, *_) in recording.by_key().items():
        if key.what != "weights" or key.micro_batch == 0:  # All micro-batches read the same ones.
            whole = key._replace(micro_batch=None, block=None, slice=None)
            totals[whole] += entry.fingerprint
            orders.setdefault(whole, entry.order)
    entries = [Entry(key, (), total, orders[key]) for key, total in totals.items()]
    return Recording(entries, recording.collectives)


def without(recording: Recording, what: str) -> Recording:
    return Recording([entry for entry in recording.entries if entry.key.what != what], recording.collectives)


def _in_order(by_key: dict[Key, list[Entry]]) -> list[Key]:
    """Step by step: each micro-batch through the units and back, and then the reduction and the update."""

    def moment(key: Key) -> tuple[int, ...]:
        if key.what == "loss" or PASSES[key.what] in ("reduction", "update"):
            return key.step, 1, list(PASSES).index(key.what)
        return key.step, 0, key.micro_batch or 0, by_key[key][0].order

    return sorted(by_key, key=moment)

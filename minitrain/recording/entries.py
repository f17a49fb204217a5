"""What a recording holds, how the ranks' recordings become one, and its form in a run folder."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from minitrain.errors import UsageError
from minitrain.recording.fingerprint import Fingerprint
from minitrain.runs.folder import FINGERPRINTS, read_records

# What is recorded, and the part of a step in which that is made.
PASSES = {
    **dict.fromkeys(("input", "weights", "output"), "forward"),
    **dict.fromkeys(("loss gradient", "loss"), "loss"),
    **dict.fromkeys(("output gradient", "input gradient", "weight gradient"), "backward"),
    "summed gradient": "reduction",
    **dict.fromkeys(("gradient norm", "learning rate", "updated weights", "running average"), "update"),
}


class Key(NamedTuple):
    """Names a tensor, or a part of one, in the same way on every mesh."""

    step: int
    what: str  # One of PASSES.
    layer: str = ""
    tensor: str = ""  # A parameter's or a buffer's name.
    use: int = 0  # How often the layer has run before in this pass.
    micro_batch: int | None = None  # Counted over the global batch.
    block: int | None = None  # Of the window, under context parallelism.
    slice: int | None = None  # Of the features, under tensor parallelism.


@dataclass(frozen=True)
class Entry:
    key: Key
    ranks: tuple[int, ...]  # One, or all that hold a ZeRO shard of it.
    fingerprint: Fingerprint
    order: int = 0  # Within a micro-batch: its unit's turn, counted through all units and back again.
    shard_of: str = ""  # Until the ranks' recordings are joined: the same for all shards of one copy.


@dataclass(frozen=True)
class Collective:
    """One rank's side of one call. All ranks are numbered as in the whole job."""

    step: int
    rank: int
    name: str
    group: str
    during: str  # The pass, if known.
    layer: str
    micro_batch: int | None
    gave: dict[int, Fingerprint]  # By the rank that it is for.
    got: dict[int, Fingerprint]  # By the rank that it is from. A reduction has only its result, under `rank`.
    op: str = ""  # A reduction's.
    epsilon: float = 0.0  # Of the type in which a reduction adds.


@dataclass
class Recording:
    """Each rank's entries are in the order in which it made them."""

    entries: list[Entry] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)

    def by_key(self) -> dict[Key, list[Entry]]:
        """A key has several entries if it has replicas."""
        found = defaultdict(list)
        for entry in self.entries:
            found[entry.key].append(entry)
        return dict(found)


def joined(by_rank: Iterable[Recording]) -> Recording:
    """One recording, in which the ZeRO shards of each tensor are added up."""
    entries: dict[tuple[Key, str | int], Entry] = {}
    collectives = []
    for recording in by_rank:
        collectives += recording.collectives
        for entry in recording.entries:
            copy = entry.key, entry.shard_of or len(entries)  # What is no shard stands by itself.
            if other := entries.get(copy):
                entry = Entry(entry.key, other.ranks + entry.ranks, other.fingerprint + entry.fingerprint)
            entries[copy] = entry
    return Recording(list(entries.values()), collectives)


def as_line(step: int, recording: Recording) -> dict[str, Any]:
    """One step's line of fingerprints.jsonl."""

    def plain(each: Fingerprint) -> list[Any]:
        return [f"{each.bits:016x}", each.squares, *each.projections]

    def sides(call: Collective) -> dict[str, Any]:
        return {side: {r: plain(f) for r, f in getattr(call, side).items()} for side in ("gave", "got")}

    return {
        "step": step,
        "tensors": [[*e.key[1:], e.order, e.ranks, plain(e.fingerprint)] for e in recording.entries],
        "collectives": [vars(call) | sides(call) for call in recording.collectives],
    }


def read_recording(folder: Path) -> Recording:
    """Empty if the run recorded nothing. Of a step that was taken again after a resume, the last take counts."""

    def parsed(plain: list[Any]) -> Fingerprint:
        bits, *numbers = plain
        squares, a, b, c, d = (float("nan" if number is None else number) for number in numbers)
        return Fingerprint(int(bits, 16), (a, b, c, d), abs(squares))

    lines = {line["step"]: line for line in read_records(folder / FINGERPRINTS)}
    recording = Recording()
    try:
        for step, line in sorted(lines.items()):
            for what, layer, tensor, use, *parts, order, ranks, plain in line["tensors"]:
                if what not in PASSES or len(parts) != 3:
                    raise ValueError(f"an entry for {what!r} is not known")
                parts = [None if part is None else int(part) for part in parts]
                key = Key(step, what, str(layer), str(tensor), int(use), *parts)
                recording.entries.append(Entry(key, tuple(map(int, ranks)), parsed(plain), int(order)))
            for call in line["collectives"]:
                sides = {side: {int(r): parsed(f) for r, f in call[side].items()} for side in ("gave", "got")}
                recording.collectives.append(Collective(**call | sides))
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise UsageError(f"{folder / FINGERPRINTS} is damaged: {error!r}") from error
    return recording

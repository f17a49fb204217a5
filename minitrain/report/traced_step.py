"""One step, cut out of trace.json."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from minitrain.meter.meter import KINDS

COMPUTE = ("forward", "backward", "update")
COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce")


@dataclass(frozen=True)
class Span:
    rank: int
    activity: str  # One of COMPUTE, a collective's name, or the axis of the mesh along which it ran.
    start: float  # In milliseconds, from when the first rank began the step.
    duration: float
    in_background: bool  # On the thread of --overlap.
    micro_batch: int = 0  # Of a forward or backward pass, counted from 1.

    @property
    def end(self) -> float:
        return self.start + self.duration


@dataclass(frozen=True)
class Moment:
    """Something that rank 0 did, and the bytes of each kind that were alive then."""

    activity: str  # Empty for allocating or freeing a buffer.
    live: dict[str, float]

    @property
    def total(self) -> float:
        return sum(self.live.values())


@dataclass(frozen=True)
class TracedStep:
    name: str
    ranks: int
    duration: float  # In milliseconds, until the last rank has finished.
    spans: list[Span]
    moments: list[Moment]

    @property
    def micro_batches(self) -> int:
        return max((span.micro_batch for span in self.spans), default=0)

    @property
    def most_bytes(self) -> float:
        return max(moment.total for moment in self.moments)


def typical_step(events: list[dict[str, Any]]) -> TracedStep | None:
    """The recorded step of median length on rank 0, or None if the job took no step."""
    steps = [event for event in events if event.get("cat") == "step"]
    if not steps:
        return None
    by_length = sorted((step for step in steps if step["pid"] == 0), key=lambda step: step["dur"])
    name = by_length[(len(by_length) - 1) // 2]["name"]
    windows = {int(s["pid"]): (s["ts"], s["ts"] + s["dur"]) for s in steps if s["name"] == name}
    origin, end = min(start for start, _ in windows.values()), max(stop for _, stop in windows.values())
    inside = [
        event
        for event in events
        if event["ph"] == "X" and event["cat"] != "step"
        if windows[event["pid"]][0] <= event["ts"] < windows[event["pid"]][1]
    ]
    main_threads = {(step["pid"], step["tid"]) for step in steps}
    # A unit takes its micro-batches in order, so counting its passes numbers them.
    visits: dict[tuple[int, str, str], Iterator[int]] = defaultdict(lambda: count(1))
    spans = [
        Span(
            e["pid"],
            _activity(e),
            (e["ts"] - origin) / 1e3,
            e["dur"] / 1e3,
            (e["pid"], e["tid"]) not in main_threads,
            next(visits[e["pid"], e["cat"], e["name"]]) if e["cat"] in ("forward", "backward") else 0,
        )
        for e in inside
    ]
    counters = [event for event in events if event["ph"] == "C" and event["pid"] == 0]
    moments = _moments(counters, [event for event in inside if event["pid"] == 0], *windows[0])
    return TracedStep(str(name), len(windows), (end - origin) / 1e3, spans, moments)


def _activity(event: dict[str, Any]) -> str:
    if event["cat"] != "collective":
        return str(event["cat"])
    return str(event.get("args", {}).get("axis", event["name"]))


def _moments(
    counters: list[dict[str, Any]], spans: list[dict[str, Any]], start: float, end: float
) -> list[Moment]:
    """In order, not in time: ZeRO-3 frees a unit microseconds before it gathers the next one.

    Of the allocations only the peaks and troughs are kept, or a ResNet's hundreds would crowd out the rest.
    """
    moments: list[Moment] = []
    live = dict.fromkeys(KINDS, 0.0)
    for event in sorted(counters + spans, key=lambda event: event["ts"] + event.get("dur", 0)):
        if event["ph"] == "C":
            live = {kind: float(event["args"][kind]) for kind in KINDS}
        if start <= event["ts"] <= end:
            moment = Moment(_activity(event) if event["ph"] == "X" else "", live)
            if (
                len(moments) > 1
                and not moments[-1].activity
                and _on_the_way(moments[-2], moments[-1], moment)
            ):
                moments.pop()
            moments.append(moment)
    if not moments:
        raise ValueError("nothing happens in a step")
    return moments


def _on_the_way(before: Moment, moment: Moment, after: Moment) -> bool:
    return min(before.total, after.total) <= moment.total <= max(before.total, after.total)

"""One rank's live bytes and timeline."""

import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from minitrain.nn.arrays import Array, DType, arrays_in

MODEL_STATE = ("parameters", "gradients", "optimizer")
KINDS = (*MODEL_STATE, "transient", "activations")

_NOT_RECORDING = nullcontext()


def owner_of(array: Array) -> Array:
    """The array whose memory this one keeps alive: itself, unless it is a view."""
    return array.base if isinstance(array.base, np.ndarray) else array


class Meter:
    """Counts an array's bytes for as long as the array really lives.

    A weak reference reports its death, so a buffer that some forgotten view keeps alive stays counted.
    Activations are many and small, so they are counted only on request or for a timeline, and never in `peak`.
    """

    def __init__(self) -> None:
        self.live = dict.fromkeys(KINDS, 0)
        self.peak = 0
        self.peak_transient = 0
        self.counts_activations = False
        self.peak_activations = self.peak_with_activations = 0
        self.events: list[dict[str, Any]] | None = None  # Chrome trace events, while recording.
        self.origin = 0.0
        self._tracked: dict[int, weakref.ref[Array]] = {}
        self._lock = threading.RLock()  # With --overlap, two threads allocate.

    def zeros(self, kind: str, size: int, dtype: DType) -> Array:
        return self.track(kind, np.zeros(size, dtype))

    def empty(self, kind: str, size: int, dtype: DType) -> Array:
        return self.track(kind, np.empty(size, dtype))

    def track(self, kind: str, array: Array) -> Array:
        """Count the memory behind `array`, all of it if this is a view, unless it is counted already."""
        owner = owner_of(array)
        key, size = id(owner), owner.nbytes

        def release(_: object) -> None:
            del self._tracked[key]
            self._change(kind, -size)

        if key not in self._tracked:
            self._tracked[key] = weakref.ref(owner, release)
            self._change(kind, size)
        return array

    def track_activations(self, cache: object) -> None:
        if self.counts_activations or self.events is not None:
            for array in arrays_in(cache):
                self.track("activations", array)

    def reset_peak(self) -> None:
        self.peak = self.peak_transient = self.peak_activations = self.peak_with_activations = 0
        self._change("transient", 0)

    def span(
        self, name: str, category: str, details: dict[str, Any] | None = None
    ) -> AbstractContextManager[object]:
        """Put a `with` block on the timeline, if one is being recorded. The block may fill in `details`."""
        if self.events is None:
            return _NOT_RECORDING
        return self._span(self.events, name, category, {} if details is None else details)

    def start_recording(self) -> None:
        self.events, self.origin = [], time.perf_counter()
        self._change("transient", 0)

    def stop_recording(self) -> list[dict[str, Any]]:
        events, self.events = self.events or [], None
        return events

    @contextmanager
    def _span(
        self, events: list[dict[str, Any]], name: str, category: str, details: dict[str, Any]
    ) -> Iterator[None]:
        start = self._microseconds()
        yield
        lane = 0 if threading.current_thread() is threading.main_thread() else 1
        timing = {"ts": start, "dur": round(self._microseconds() - start, 1)}
        events.append({"name": name, "cat": category, "ph": "X", "tid": lane, **timing, "args": details})

    def _change(self, kind: str, size: int) -> None:
        with self._lock:
            live = self.live
            live[kind] += size
            if size >= 0:
                total, activations = sum(live.values()), live["activations"]
                self.peak = max(self.peak, total - activations)
                self.peak_transient = max(self.peak_transient, live["transient"])
                if activations:
                    self.peak_activations = max(self.peak_activations, activations)
                    self.peak_with_activations = max(self.peak_with_activations, total)
            if self.events is not None:
                self.events.append(
                    {"name": "live bytes", "ph": "C", "ts": self._microseconds(), "args": {**live}}
                )

    def _microseconds(self) -> float:
        return round((time.perf_counter() - self.origin) * 1e6, 1)

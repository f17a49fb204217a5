"""What a run's steps cost this rank, counted from live arrays and real calls."""

import time
from collections import Counter, defaultdict
from collections.abc import Container
from contextlib import ExitStack
from typing import Any

from minitrain.machine import peak_resident_bytes
from minitrain.meter.activations import Activations
from minitrain.meter.meter import MODEL_STATE
from minitrain.train.callbacks import Callback, Record, Training
from minitrain.train.memory_check import largest_micro_batch

_TRACED_STEPS, _WARM_UP_STEPS = 3, 2


class Measurements(Callback):
    """Of the steps of one job, up to `last_step`. A step's traffic is that of the fullest one."""

    def __init__(self, trainer: Training, last_step: int, expected: Activations | None) -> None:
        self._trainer = trainer
        self._meter = trainer.comm.meter
        self.examples = 0
        self.seconds = 0.0
        self.events: list[dict[str, Any]] = []
        self._steps = self._sent = self._other = self._peak = self._peak_transient = 0
        self._activations = self._peak_with_activations = self._batch = self._fullest_batch = 0
        # The meter sees what units hand over, and not what a recomputing one rebuilds inside its backward.
        self._recomputed = expected and round(expected.recomputed * largest_micro_batch(trainer))
        self._groups = trainer.engine.mesh.groups
        self._guards = {group.guard for group in (trainer.comm, *self._groups.values())}
        self._sent_by_group = dict.fromkeys(self._groups, 0)
        self._traffic: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)  # By group and collective.
        self._span = ExitStack()
        self._note_state()
        first = trainer.engine.position.step + 1
        first = max(first, min(first + _WARM_UP_STEPS, last_step - _TRACED_STEPS + 1))
        self._traced = range(
            first, min(first + _TRACED_STEPS, last_step + 1) if trainer.settings.trace else first
        )

    @property
    def samples_per_second(self) -> float:
        return self.examples / self.seconds if self.seconds else 0.0

    def before_step(self, trainer: Training) -> None:
        step, meter = trainer.engine.position.step + 1, self._meter
        if step in self._traced and meter.events is None:
            trainer.engine.bookkeeping.barrier()  # The ranks' clocks start together.
            meter.start_recording()
        done_in_epoch = (step - 1) % trainer.steps_per_epoch * trainer.settings.batch_size
        self._batch = min(trainer.settings.batch_size, trainer.train_examples.count - done_in_epoch)
        meter.counts_activations = self._batch > self._fullest_batch  # The first full step tells all.
        for group in self._groups.values():
            group.traffic.clear()
        self._other_before, self._start = self._other_bytes(), time.perf_counter()
        meter.reset_peak()
        self._span.enter_context(meter.span(f"step {step}", "step"))

    def before_update(self, trainer: Training) -> None:
        self._note_state()

    def after_step(self, trainer: Training, record: Record) -> None:
        step, meter = record["step"], self._meter
        self._span.close()
        self.seconds += time.perf_counter() - self._start
        self.examples += self._batch
        if meter.counts_activations:
            self._activations = meter.peak_activations
            self._peak_with_activations = meter.peak_with_activations
            self._fullest_batch, meter.counts_activations = self._batch, False
        self._steps += 1
        self._other = max(self._other, self._other_bytes() - self._other_before)
        self._peak = max(self._peak, meter.peak)
        self._peak_transient = max(self._peak_transient, meter.peak_transient)
        self._note_traffic()
        if meter.events is not None and (step + 1 not in self._traced or trainer.agreed_signal):
            self.events = meter.stop_recording()

    def of_this_rank(self) -> dict[str, Any]:
        """summary.json lists each of these by rank."""
        peak = max(self._peak, sum(self._state.values()))
        return {
            "model_state_bytes": sum(self._state.values()),
            "memory_bytes": self._state
            | {
                "transient": self._peak_transient,
                "peak": peak,
                "activations": self._activations,
                "peak_with_activations": max(peak, self._peak_with_activations),
            },
            "recomputed_bytes": self._recomputed if self._trainer.settings.recompute else 0,
            "bytes_sent_per_step": self._sent,
            "other_bytes_per_step": self._other,
            "traffic_per_step": self._mean_traffic(self._groups),
            "bytes_sent_by_group": self._sent_by_group,
            "traffic_by_group": {name: self._mean_traffic([name]) for name in self._groups},
            "most_in_flight": self._trainer.engine.most_in_flight,
            "peak_rss_bytes": peak_resident_bytes(),
        }

    def trace(self) -> dict[str, Any]:
        """Every rank's events in Chrome's trace format, one process per rank. Collective."""
        self.events = self._meter.stop_recording() or self.events  # A callback may have ended the run early.
        events: list[dict[str, Any]] = []
        for rank, own in enumerate(self._trainer.engine.bookkeeping.all_gather_objects(self.events)):
            events.append({"name": "process_name", "ph": "M", "pid": rank, "args": {"name": f"rank {rank}"}})
            # Perfetto wants thread ids as a kernel gives them: unique, and no other process's id.
            first_thread = self._trainer.comm.size + 2 * rank
            events.extend(event | {"pid": rank, "tid": first_thread + event.get("tid", 0)} for event in own)
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def _note_state(self) -> None:
        self._state = {kind: self._meter.live[kind] for kind in MODEL_STATE}

    def _note_traffic(self) -> None:
        sent: Counter[str] = Counter()
        for name, group in self._groups.items():
            for collective, traffic in group.traffic.items():
                self._traffic[name, collective].update(vars(traffic))
                sent[name] += traffic.bytes_sent
            self._sent_by_group[name] = max(self._sent_by_group[name], sent[name])
        self._sent = max(self._sent, sent.total())

    def _mean_traffic(self, groups: Container[str]) -> dict[str, dict[str, float]]:
        """By collective, a step's calls, bytes and seconds in these groups together."""
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for (group, collective), traffic in self._traffic.items():
            if group in groups:
                totals[collective].update(traffic)
        return {name: {key: n / self._steps for key, n in total.items()} for name, total in totals.items()}

    def _other_bytes(self) -> int:
        return self._trainer.engine.bookkeeping.bytes_sent + sum(guard.bytes_sent for guard in self._guards)

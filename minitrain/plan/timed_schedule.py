"""What the planner asks of a schedule, answered quickly for any number of micro-batches."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import accumulate

import numpy as np

from minitrain.engine.scheduling import PipelinePlan, ScheduleSource
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.parallel.schedules import BACKWARD, FORWARD, SCHEDULES, WEIGHTS, Instructions, most_held
from minitrain.plan.simulator import PassTimes, Timeline, simulate

_MOST_PASSES_DRAWN = 1_000_000


class TimedSchedule:
    """A schedule's name, function or file, on so many ranks. The instructions are those that training runs."""

    def __init__(self, source: ScheduleSource, ranks: int, virtual_stages: int | None = None) -> None:
        self._plan = PipelinePlan(source, ranks, virtual_stages)
        self._built_in = SCHEDULES.get(str(source) if ranks > 1 else "1f1b")
        self.ranks, self.stage_ranks = ranks, self._plan.stage_ranks
        self.has_weight_passes = self._plan.has_weight_passes
        self.held, self.seconds = cache(self._held), cache(self._seconds)
        self.most_kept = cache(self._most_kept)
        self._instructions = lru_cache(maxsize=4)(self._written)

    def timeline(self, micro_batches: int, times: Sequence[PassTimes]) -> Timeline:
        if 2 * len(times) * micro_batches > _MOST_PASSES_DRAWN:
            raise UsageError(f"a timeline has room for {_MOST_PASSES_DRAWN:,} passes; give a smaller batch")
        return simulate(self._instructions(micro_batches), times)

    def least_seconds(self, micro_batches: int, times: Sequence[PassTimes]) -> float:
        """No order is faster: a rank waits for the stages before its first, and then does all its own work."""
        busy, before = [0.0] * self.ranks, 0.0
        for rank, (forward, backward, weights) in zip(self.stage_ranks, times, strict=True):
            busy[rank] = (busy[rank] or before) + micro_batches * (forward + backward + weights)
            before += forward if self.has_weight_passes else forward + backward + weights
        return max(busy)

    def _held(self, micro_batches: int) -> list[float]:
        """By rank, the most micro-batches whose activations it holds."""
        held = self._extended(micro_batches, lambda lists: [most_held(own) for own in lists])
        return [int(count) if count.is_integer() else count for count in held.tolist()]

    def _most_kept(self, micro_batches: int, kept: tuple[tuple[float, float], ...]) -> list[float]:
        """The same in bytes. For one micro-batch, each stage keeps so many from F to B, and so many from B to W."""
        late = self.has_weight_passes
        changes = [{FORWARD: a, BACKWARD: late * b - a, WEIGHTS: -b} for a, b in kept]

        def peaks(lists: Instructions) -> list[float]:
            return [max(accumulate(changes[i.stage][i.kind] for i in own)) for own in lists]

        return [float(peak) for peak in self._extended(micro_batches, peaks)]

    def _seconds(self, micro_batches: int, times: tuple[PassTimes, ...]) -> float:
        return float(self._extended(micro_batches, lambda lists: simulate(lists, times).seconds))

    def _extended(self, micro_batches: int, measure: Callable[[Instructions], object]) -> Array:
        """In a full pipeline a built-in schedule repeats every P micro-batches, and each repeat adds as much."""
        repeats, rest = divmod(micro_batches, self.ranks)
        if self._built_in is None or repeats < 8:
            return np.array(measure(self._instructions(micro_batches)))
        three, four = (np.array(measure(self._instructions(n * self.ranks + rest))) for n in (3, 4))
        return np.asarray(four + (repeats - 4) * (four - three))

    def _written(self, micro_batches: int) -> Instructions:
        if self._built_in is None:
            # This checks them, which takes longer than timing them.
            return self._plan.instructions(micro_batches)
        return self._built_in(self.ranks, micro_batches, len(self.stage_ranks) // self.ranks)


_built_in_schedule = lru_cache(maxsize=32)(TimedSchedule)


def timed_schedule(source: ScheduleSource, ranks: int, virtual_stages: int | None = None) -> TimedSchedule:
    """A search asks for the same ones again and again. A file is read anew, since it may have changed."""
    if isinstance(source, str) and source in SCHEDULES:
        return _built_in_schedule(source, ranks, virtual_stages)
    return TimedSchedule(source, ranks, virtual_stages)

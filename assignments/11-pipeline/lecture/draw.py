"""Time the four schedules in the simulator."""

from minitrain.course.lectures import panels, save
from minitrain.parallel.schedules import SCHEDULES, most_held, stage_ranks
from minitrain.plan.drawing import draw_passes
from minitrain.plan.simulator import PassTimes, simulate


def timed(name, ranks, micro_batches):
    """(timeline, rank 0's activations), for a model that takes 4 seconds in each of F, B and W."""
    schedule = SCHEDULES[name](ranks, micro_batches)
    stages = len(stage_ranks(schedule))
    return simulate(schedule, [PassTimes(*[4 / stages] * 3)] * stages), most_held(schedule[0]) / ranks


names = "gpipe", "1f1b", "interleaved", "zb-h1"
timelines = [timed(name, 4, 8)[0] for name in names]
titles = [f"{name}: idle {each.idle_share:.0%}" for name, each in zip(names, timelines, strict=True)]
figure, axes = panels(*titles, stacked=True)
for one, timeline in zip(axes, timelines, strict=True):
    draw_passes(one, timeline)
axes[-1].set_xlabel("time. F is blue, B orange and W green; a rank's second stage is lighter")
(four, held_of_four), (eight, held_of_eight) = timed("1f1b", 4, 32), timed("1f1b", 8, 32)
answer = f"""
Simulated, from 4 ranks to 8:

  the step               {four.seconds / eight.seconds:.2f} times as fast
  rank 0's activations   {held_of_eight / held_of_four:.2f} times as many

The bubble grows from {four.idle_share:.0%} to {eight.idle_share:.0%}.
Rank 0 has half the layers, and twice the micro-batches.
"""
save(__file__, figure, answer)

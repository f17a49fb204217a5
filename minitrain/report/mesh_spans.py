"""What a traced step's collectives mean on a mesh: the trace names the call, and its place tells the purpose."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace

from minitrain.report.model_map import ModelMap
from minitrain.report.traced_step import COLLECTIVES, COMPUTE, Span, TracedStep

TENSOR, BUBBLE = "tensor", "bubble"
WITHIN_PASSES = TENSOR, "context", "experts"
_PASSES = ("forward", "backward")


def on_mesh(step: TracedStep, tp_size: int, pp_size: int) -> TracedStep:
    if any(span.activity == TENSOR for span in step.spans):  # Older traces do not name the axis.
        tp_size = 1
    spans = [span for rank in range(step.ranks) for span in _of_rank(step, rank, tp_size, pp_size)]
    return replace(step, spans=spans)


def activities(layouts: Iterable[ModelMap | None]) -> tuple[str, ...]:
    """What a timeline's legend lists."""
    meshes = [layout for layout in layouts if layout and layout.is_mesh]
    axes = [axis for axis in WITHIN_PASSES if any(getattr(mesh, axis) > 1 for mesh in meshes)]
    return *COMPUTE, *COLLECTIVES, *axes, *[BUBBLE] * any(mesh.pipeline > 1 for mesh in meshes)


def bubble_share(step: TracedStep) -> float:
    """Of all ranks' time until the last backward pass has ended."""
    end = _end_of_passes(step)
    waits = (min(span.end, end) - span.start for span in step.spans if span.activity == BUBBLE)
    return sum(wait for wait in waits if wait > 0) / (step.ranks * end or 1)


def _of_rank(step: TracedStep, rank: int, tp_size: int, pp_size: int) -> list[Span]:
    own = sorted((span for span in step.spans if span.rank == rank), key=lambda span: span.start)
    passes = [span for span in own if span.activity in _PASSES]
    starts, end = [span.start for span in passes], _end_of_passes(step)
    is_later_stage = rank >= step.ranks // pp_size
    spans = []
    for span in own:
        latest = bisect_right(starts, span.start) - 1
        in_a_pass = span.activity not in _PASSES and latest >= 0 and span.start < passes[latest].end
        if tp_size > 1 and not span.in_background and (in_a_pass or span.activity == "all_to_all"):
            span = replace(span, activity=TENSOR)
        elif span.activity == "send_receive":
            span = replace(span, activity=BUBBLE)
        elif is_later_stage and span.activity not in _PASSES and span.start < end < span.end:
            # A pipeline stage that has finished waits in its next collective for those before it.
            spans.append(replace(span, activity=BUBBLE, duration=end - span.start))
            span = replace(span, start=end, duration=span.end - end)
        spans.append(span)
    return spans


def _end_of_passes(step: TracedStep) -> float:
    return max((span.end for span in step.spans if span.activity in _PASSES), default=0.0)

"""The report's charts, each drawn on given axes. Importing this needs matplotlib.

No name from a run is ever drawn: names stay in the page, as text.
"""

import base64
import io
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from minitrain.meter.meter import KINDS
from minitrain.nn.arrays import Array
from minitrain.report.mesh_spans import BUBBLE, TENSOR, WITHIN_PASSES
from minitrain.report.stored_run import Points, StoredRun
from minitrain.report.traced_step import COMPUTE, Span, TracedStep

# What stays is cool and what comes and goes is warm; compute is cool and communication is warm.
COLOURS = {
    "parameters": "#1f4e89",
    "gradients": "#5b9bd5",
    "optimizer": "#bcd5ec",
    "transient": "#e4570f",
    "activations": "#8a8f98",
    "forward": "#56b99b",
    "backward": "#0d6b57",
    "update": "#2b2f36",
    "all_gather": "#f4b942",
    "reduce_scatter": "#d9480f",
    "all_reduce": "#c77dba",
    "all_to_all": "#8c2f6b",
    "send_receive": "#9a7b4f",
    "data": "#f4b942",
    "pipeline": "#9a7b4f",
    "context": "#e0245e",
    "experts": "#b5a400",
    "expert_replicas": "#6b4f00",
    "shift": "#e0245e",
    TENSOR: "#8c2f6b",
    BUBBLE: "#dfe2e6",
}
LABELS = {name: name.replace("_", "-") for name in COLOURS} | {
    "optimizer": "optimiser state",
    "transient": "transient buffers",
    "data": "between replicas",
    "pipeline": "between pipeline stages",
    "context": "round the context ring",
    "experts": "to and from experts",
    "expert_replicas": "between the experts' replicas",
    "shift": "ring hops",
    TENSOR: "tensor-parallel sums",
    BUBBLE: "bubble",
}
RUN_COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#7b2d8e", "#d55e00", "#0072b2", "#cc79a7", "#444444")
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a8f98",
    "svg.fonttype": "none",
    "svg.hashsalt": "minitrain",  # The same runs give the same page.
}
MOST_RANKS_DRAWN = 16
_MOST_LOADS_DRAWN = 200
_MOST_POINTS = 500
_DASH = 5  # In line widths.


def as_data_url(draw: Callable[[Axes], None], width: float, height: float) -> str:
    """One chart as an SVG image, of a size in inches."""
    image = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def run_colour(index: int) -> str:
    return RUN_COLOURS[index % len(RUN_COLOURS)]


def draw_curves(axes: Axes, runs: Sequence[StoredRun], name: str) -> None:
    """Training as lines and evaluations as dots. Runs that coincide take turns along their common line."""
    values: list[float] = []
    lines = [_thinned(run.training.get(name, [])) for run in runs]
    for index, (run, training) in enumerate(zip(runs, lines, strict=True)):
        alike = [other for other, line in enumerate(lines) if _coincide(line, training)]
        later = len(alike) - 1 - alike.index(index)
        dashes = (_DASH * later, (_DASH, _DASH * (len(alike) - 1))) if len(alike) > 1 else "solid"
        test, colour = _thinned(run.test.get(name, [])), run_colour(index)
        axes.plot(*training, color=colour, linestyle=dashes, marker="." if training.shape[1] == 1 else "")
        axes.plot(*test, "o", color=colour, markersize=5 + 3 * min(later, 3), zorder=3)
        values += [value for value in (*training[1], *test[1]) if np.isfinite(value)]
    if not values:
        axes.text(0.5, 0.5, "no finite values", ha="center", transform=axes.transAxes)
        axes.set_yticks([])
    elif name == "loss":
        _scale_loss_axis(axes, values, [line[1, 0] for line in lines if line.size and line[1, 0] > 0])
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.grid(axis="y", color="#e6e8eb")


def draw_memory(axes: Axes, step: TracedStep, most_bytes: float) -> None:
    moments = [*step.moments, step.moments[-1]]  # The last one needs a right edge.
    layers = [[moment.live[kind] / 1e6 for moment in moments] for kind in KINDS]
    colours = [COLOURS[kind] for kind in KINDS]
    axes.stackplot(range(len(moments)), layers, colors=colours, step="post", linewidth=0)
    axes.set(xlim=(0, len(step.moments)), ylim=(0, 1.04 * most_bytes / 1e6 or 1), ylabel="MB")

    computing = [
        (at, moment.activity) for at, moment in enumerate(step.moments) if moment.activity in COMPUTE
    ]
    phases = [(name, [at for at, _ in group]) for name, group in groupby(computing, lambda pair: pair[1])]
    if len(phases) > len(COMPUTE):
        axes.set(xticks=[], xlabel=f"{step.micro_batches} micro-batches")
        return
    passes = [(name, (places[0] + places[-1] + 1) / 2) for name, places in phases if name != "update"]
    axes.set_xticks([middle for _, middle in passes], [name for name, _ in passes])
    axes.tick_params(axis="x", length=0, pad=7)


def draw_load(axes: Axes, load: Array) -> None:
    """`load` has a row for each step: its number, and then each expert's tokens. Long runs are added up in groups."""
    groups = np.array_split(load, min(len(load), _MOST_LOADS_DRAWN))
    tokens = np.array([group[:, 1:].sum(axis=0) for group in groups])
    shares = 100 * tokens / np.maximum(tokens.sum(axis=1, keepdims=True), 1)
    edges = [load[0, 0] - 1, *(group[-1, 0] for group in groups)]
    axes.stackplot(edges, np.vstack([shares[:1], shares]).T, colors=RUN_COLOURS, step="pre", linewidth=0)
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, 100), xlabel="step", ylabel="% of tokens")


def draw_timeline(axes: Axes, step: TracedStep, milliseconds: float) -> None:
    """A row for each rank. With --overlap, the row's lower half is the communicating thread."""
    ranks = range(min(step.ranks, MOST_RANKS_DRAWN))
    height = 0.4 if any(span.in_background for span in step.spans) else 0.8
    bars: dict[tuple[int, bool, str], list[tuple[float, float]]] = {}
    for span in step.spans:
        if span.rank in ranks and span.activity in COLOURS:
            bars.setdefault((span.rank, span.in_background, span.activity), []).append(
                (span.start, span.duration)
            )
    for (rank, in_background, activity), intervals in bars.items():
        top = rank - 0.4 + height * in_background
        is_inner = activity in WITHIN_PASSES  # These lie within the passes, which should still show.
        band = (top + height * 0.7, height * 0.3) if is_inner else (top, height)
        axes.broken_barh(intervals, band, facecolor=COLOURS[activity], linewidth=0, zorder=1 + is_inner)
    if any(span.activity == BUBBLE for span in step.spans):
        _number_passes(axes, step, milliseconds)
    axes.set(xlim=(0, milliseconds or 1), ylim=(len(ranks) - 0.5, -0.5), xlabel="ms")
    axes.set_yticks(ranks, [f"rank {rank}" for rank in ranks])
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def _number_passes(axes: Axes, step: TracedStep, milliseconds: float) -> None:
    """A pipeline's schedule shows in which micro-batch each pass is for. A narrow pass has no room to say."""
    passes: dict[tuple[int, str, int], list[Span]] = {}
    for span in step.spans:
        if span.micro_batch and span.rank < MOST_RANKS_DRAWN:
            passes.setdefault((span.rank, span.activity, span.micro_batch), []).append(span)
    inches = axes.bbox.width / axes.figure.dpi
    for (rank, activity, number), spans in passes.items():
        widest = max(spans, key=lambda span: span.duration)
        if widest.duration / (milliseconds or 1) * inches > 0.06 * len(str(number)):
            colour = "black" if activity == "forward" else "white"
            middle = widest.start + widest.duration / 2
            axes.text(middle, rank, str(number), color=colour, size=7, ha="center", va="center")


def _scale_loss_axis(axes: Axes, losses: list[float], first_losses: list[float]) -> None:
    """One run that diverges must not flatten the others."""
    least, most = min(losses), min(max(losses), 10 * max(first_losses, default=np.inf))
    if 0 < 100 * least < most:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    if most < max(losses):
        axes.set_ylim(least - 0.2 * abs(least), most)


def _coincide(line: Any, other: Any) -> bool:
    return line.shape == other.shape and bool(np.allclose(line, other, rtol=1e-3, equal_nan=True))


def _thinned(curve: Points) -> Any:
    """Steps and values, as two rows. A long curve is averaged over runs of steps; NaN leaves a gap."""
    points = np.array(curve, float).reshape(-1, 2).clip(-1e30, 1e30)
    if len(points) > _MOST_POINTS:
        starts = np.arange(0, len(points), -(-len(points) // _MOST_POINTS))
        with np.errstate(invalid="ignore"):
            points = np.add.reduceat(np.nan_to_num(points), starts) / np.add.reduceat(
                np.isfinite(points), starts
            )
    return points.T

"""The tour in one picture: each stage's memory through a step, over its timeline. Needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch

from minitrain.insight import charts
from minitrain.insight.recorded import RecordedRun
from minitrain.insight.traced_step import COLLECTIVES, COMPUTE
from minitrain.meter.meter import KINDS

_TITLES = {"ddp": "DDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}


def write_picture(runs: Sequence[RecordedRun], path: Path) -> None:
    """The runs are finished and traced, and differ only in their stage."""
    steps = [run.traced for run in runs if run.traced]
    with matplotlib.rc_context(charts.STYLE | {"font.size": 10}):
        figure = Figure((9.4, 5.9), layout=ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.06))
        upper, lower = figure.subfigures(2, height_ratios=(2.15, 1), squeeze=False).flat
        memory_row, timeline_row = (part.subplots(1, len(runs), sharey=True) for part in (upper, lower))
        for run, step, memory, timeline in zip(runs, steps, memory_row, timeline_row, strict=True):
            assert run.costs
            charts.draw_memory(memory, step, max(step.most_bytes for step in steps))
            charts.draw_timeline(timeline, step, max(step.duration for step in steps))
            memory.set_title(_TITLES[run.config["stage"]], fontweight="bold", fontsize=13, pad=34)
            facts = f"holds {run.costs.state / 1e6:.1f} MB, sends {run.costs.sent / 1e6:.1f}\n"
            memory.text(
                0.5, 1.02, f"{facts}weights {run.weights_hash[:10]}", ha="center", transform=memory.transAxes
            )
            memory.set_ylabel("MB on one rank, through a step" if memory is memory_row[0] else "")
        for part, names in ((upper, KINDS), (lower, (*COMPUTE, *COLLECTIVES))):
            patches = [Patch(color=charts.COLOURS[name], label=charts.LABELS[name]) for name in names]
            part.legend(
                handles=patches, loc="outside lower center", ncols=len(names), frameon=False, handlelength=1
            )
        figure.savefig(path, dpi=180)

"""The tour in one picture: each run's memory through a step, over its timeline. Needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch

from minitrain.meter.meter import KINDS
from minitrain.report import charts
from minitrain.report.mesh_spans import activities
from minitrain.report.stored_run import StoredRun


def write_picture(runs: Sequence[StoredRun], titles: Sequence[str], path: Path) -> None:
    """The runs are finished and traced, and differ only in how they were spread."""
    steps = [run.traced for run in runs if run.traced]
    on_meshes = any(run.layout and run.layout.is_mesh for run in runs)
    with matplotlib.rc_context(charts.STYLE | {"font.size": 10}):
        figure = Figure(
            (2.35 * len(runs), 5.9 + on_meshes), layout=ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.06)
        )
        upper, lower = figure.subfigures(2, height_ratios=(2.15, 1 + 0.5 * on_meshes), squeeze=False).flat
        memory_row = upper.subplots(1, len(runs), sharey=True)
        timeline_row = lower.subplots(1, len(runs), sharey=not on_meshes)
        for run, title, step, memory, timeline in zip(
            runs, titles, steps, memory_row, timeline_row, strict=True
        ):
            assert run.costs
            charts.draw_memory(memory, step, max(step.most_bytes for step in steps))
            charts.draw_timeline(
                timeline, step, step.duration if on_meshes else max(s.duration for s in steps)
            )
            memory.set_title(title, fontweight="bold", fontsize=13, pad=34)
            facts = f"holds {run.costs.state / 1e6:.1f} MB, sends {run.costs.sent / 1e6:.1f}\n"
            memory.text(
                0.5, 1.02, f"{facts}weights {run.weights_hash[:10]}", ha="center", transform=memory.transAxes
            )
            memory.set_ylabel("MB on one rank, through a step" if memory is memory_row[0] else "")
        for part, names in ((upper, KINDS), (lower, activities(run.layout for run in runs))):
            patches = [Patch(color=charts.COLOURS[name], label=charts.LABELS[name]) for name in names]
            columns = len(names) if len(names) <= 2 * len(runs) else -(-len(names) // 2)
            part.legend(
                handles=patches, loc="outside lower center", ncols=columns, frameon=False, handlelength=1
            )
        figure.savefig(path, dpi=180)

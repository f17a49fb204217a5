"""A step's timeline, as text or as a picture: a row for each pipeline rank, and time from left to right."""

from pathlib import Path
from typing import Any

from minitrain.errors import import_extra
from minitrain.parallel.schedules import BACKWARD, FORWARD, WEIGHTS
from minitrain.plan.simulator import Timeline

KEY = """F3 is micro-batch 3's forward pass, B its backward pass, and W its weights' gradient if that is separate.
A rank's pipeline stages take capital and small letters in turn. A dot is idle time."""

_COLUMNS = 100
_MOST_PASSES_LABELLED = 80  # On one rank.
# A rank's pipeline stages take the darker and the lighter shade in turn.
_COLOURS = {
    FORWARD: ("#6baed6", "#c6dbef"),
    BACKWARD: ("#fd8d3c", "#fdd0a2"),
    WEIGHTS: ("#74c476", "#c7e9c0"),
}
_MEANINGS = {FORWARD: "forward", BACKWARD: "backward", WEIGHTS: "the weights' gradient"}


def as_text(timeline: Timeline) -> str:
    scale, lines = _COLUMNS / timeline.seconds, []
    for rank, own in enumerate(timeline.passes):
        stages, cells = sorted({each.instruction.stage for each in own}), ["."] * _COLUMNS
        for (kind, number, stage), start, end in own:
            letter = kind.lower() if stages.index(stage) % 2 else kind
            first, room = round(start * scale), round(end * scale) - round(start * scale)
            label = f"{letter}{number}"
            cells[first : first + room] = label.ljust(room, "-") if len(label) <= room else letter * room
        lines.append(f"rank {rank:>{len(str(len(timeline.passes) - 1))}} {''.join(cells)}")
    return "\n".join(lines)


def draw_passes(axes: Any, timeline: Timeline) -> None:
    """On matplotlib's axes."""
    is_roomy = max(map(len, timeline.passes)) <= _MOST_PASSES_LABELLED
    for rank, own in enumerate(timeline.passes):
        stages = sorted({each.instruction.stage for each in own})
        axes.broken_barh(
            [(start, end - start) for _, start, end in own],
            (rank - 0.45, 0.9),
            facecolors=[_COLOURS[kind][stages.index(stage) % 2] for (kind, _, stage), _, _ in own],
            edgecolor="white",
            linewidth=0.5 * is_roomy,
            rasterized=not is_roomy,
        )
        for instruction, start, end in own if is_roomy else ():
            axes.text((start + end) / 2, rank, instruction.micro_batch, ha="center", va="center", fontsize=7)
    axes.set(ylim=(len(timeline.passes) - 0.5, -0.5), ylabel="pipeline rank")
    axes.locator_params(axis="y", integer=True)


def save_picture(timeline: Timeline, path: Path, title: str = "", unit: str = "seconds") -> None:
    size = 13, min(1.6 + 0.4 * len(timeline.passes), 12)
    figure = import_extra("matplotlib.figure", "--timeline FILE").Figure(figsize=size, layout="constrained")
    axes, kinds = figure.subplots(), {each.instruction.kind for each in timeline.passes[0]}
    draw_passes(axes, timeline)
    patch = import_extra("matplotlib.patches", "--timeline FILE").Patch
    keys = [patch(color=_COLOURS[kind][0], label=text) for kind, text in _MEANINGS.items() if kind in kinds]
    figure.legend(handles=keys, loc="outside lower right", ncols=3, frameon=False)
    axes.set(xlim=(0, timeline.seconds), xlabel=unit)
    axes.set_title(title, parse_math=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)

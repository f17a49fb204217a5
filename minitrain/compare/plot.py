"""Loss curves overlaid, with their differences from the first on a log axis beneath."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minitrain.compare.alignment import Alignment
from minitrain.compare.curves import Curve
from minitrain.compare.verdict import gaps
from minitrain.errors import import_extra

_DASHES = ("-", "--", ":", "-.")


def save_plot(path: Path, ways: Sequence[Alignment], tolerance: float | None, title: str = "") -> None:
    curves = [ways[0].base, *(way.other for way in ways)]
    figure = import_extra("matplotlib.figure", "--plot").Figure(figsize=(8, 5.5), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    # The first is broad and pale, so that it still shows when another lies exactly on it.
    lines = above.plot(
        curves[0].numbers, curves[0].losses, color="0.75", linewidth=5, marker=_marker(curves[0])
    )
    for number, curve in enumerate(curves[1:]):
        style = {"color": f"C{number}", "linestyle": _DASHES[number % 4], "linewidth": 1.3}
        lines += above.plot(curve.numbers, curve.losses, marker=_marker(curve), **style)
    losses = np.concatenate([curve.losses[np.isfinite(curve.losses)] for curve in curves])
    if len(losses) and 0 < losses.min() < losses.max() / 100:
        above.set_yscale("log")
    for text in above.legend(lines, [curve.name for curve in curves], loc="upper right").get_texts():
        text.set_parse_math(False)  # A $ in a file's name is no formula.
    above.set(ylabel="training loss", title=title)
    _draw_differences(below, ways, tolerance)
    below.set(xlabel="epoch" if all(curve.unit == "epoch" for curve in curves) else "step")
    for axes in (above, below):
        axes.grid(alpha=0.25)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _draw_differences(axes: Any, ways: Sequence[Alignment], tolerance: float | None) -> None:
    """A log axis has no zero, so steps with equal bits sit on a line of their own at the bottom."""
    shown = np.concatenate([*map(gaps, ways), [tolerance or 0]])
    shown = shown[(shown > 0) & (shown < math.inf)]
    low = math.floor(math.log10(shown.min() if len(shown) else 1e-16))
    high = math.ceil(math.log10(shown.max() if len(shown) else 1.0))
    stride = max(1, math.ceil((high - low) / 5))
    zero = 10.0 ** (low - stride)
    for number, way in enumerate(ways):
        heights, size = np.maximum(gaps(way), zero), 4 if len(way.steps) < 200 else 2
        axes.plot(way.steps, heights, "os^v"[number % 4], color=f"C{number}", markersize=size)
    if tolerance:
        axes.axhline(tolerance, color="0.3", linestyle="--", linewidth=1)
        place = {"xycoords": ("axes fraction", "data"), "xytext": (4, 3), "textcoords": "offset points"}
        axes.annotate(f"tolerance {tolerance:g}", (0, tolerance), color="0.3", fontsize=9, **place)
    axes.set(yscale="log", ylabel="relative difference")
    powers = range(low, high + 1, stride)
    axes.set_yticks(
        [zero, *(10.0**power for power in powers)], ["equal", *(f"1e{power}" for power in powers)]
    )
    axes.set_ylim(zero / 10 ** (stride / 2), 10.0 ** (high + stride * 0.8))
    axes.minorticks_off()
    axes.locator_params(axis="x", integer=True)


def _marker(curve: Curve) -> str:
    return "o" if len(curve.losses) == 1 else ""

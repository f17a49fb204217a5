"""`minitrain compare`: say whether loss curves are the same, and if not, where they part."""

import argparse
import math
from pathlib import Path
from typing import Any

from tabulate import tabulate

from minitrain.errors import UsageError
from minitrain.insight.compare import differing_settings, judge
from minitrain.insight.compare_plot import require_plottable, save_plot
from minitrain.insight.curves import read_curve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("base", type=Path, metavar="RUN", help="a run folder, or a CSV or JSON Lines file of step and loss")
    add("others", type=Path, nargs="+", metavar="RUN", help="each of these is compared with the first")
    add("--plot", type=Path, metavar="FILE", help="draw the curves and their differences: .png, .svg or .pdf")
    add(
        "--tolerance",
        type=float,
        default=1e-5,
        metavar="T",
        help="relative; 0 asks for equal bits (default: 1e-5)",
    )
    add("--column", metavar="NAME", help="the loss's column, in a file that has several")
    parser.epilog = "Like diff, it exits with 0 if the runs agree, 1 if they part, and 2 on bad input."


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.tolerance < math.inf:
        raise UsageError(f"--tolerance must be a finite number, at least 0, not {args.tolerance}")
    if args.plot:
        require_plottable(args.plot)
    curves = [read_curve(path, args.column) for path in (args.base, *args.others)]
    verdicts = [judge(curves[0], curve, args.tolerance) for curve in curves[1:]]
    for curve in curves:
        for note in curve.notes:
            print(f"Note on {curve.name}: {note}")
    for curve, verdict in zip(curves[1:], verdicts, strict=True):
        print(f"{curves[0].name} and {curve.name}: {verdict.text}")

    runs = [curve for curve in curves if curve.config]
    if settings := differing_settings(runs):
        rows = [(name, *map(_shown, values)) for name, values in settings.items()]
        print(
            "\n"
            + tabulate(rows, ("settings that differ", *(run.name for run in runs)), disable_numparse=True)
        )
    elif len(runs) > 1:
        print("No setting differs.")
    if args.plot:
        save_plot(args.plot, curves, args.tolerance)
        print(f"\nPlot: {args.plot}")
    return 0 if all(verdict.agrees for verdict in verdicts) else 1


def _shown(value: Any) -> str:
    text = "-" if value is None else str(value)
    return text if len(text) <= 40 else f"{text[:18]}...{text[-18:]}"

"""`minitrain compare`: say whether loss curves are the same, and if not, where they part."""

import argparse
import re
from pathlib import Path
from typing import Any

from tabulate import tabulate

from minitrain import validation
from minitrain.check.run_folders import recorded_difference
from minitrain.cli.common.outputs import require_picture
from minitrain.compare.curves import read_curve
from minitrain.compare.log_columns import columns_called
from minitrain.compare.plot import save_plot
from minitrain.compare.settings_diff import differing_settings
from minitrain.compare.tensor_diff import tensor_differences
from minitrain.compare.verdict import judge
from minitrain.errors import UsageError
from minitrain.runs.folder import CHECKPOINT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "base",
        type=Path,
        metavar="RUN",
        help="a run folder, or a log: CSV, JSON, NumPy, TensorBoard or printed",
    )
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
    add("--step-column", metavar="NAME", help="the step's column, in a file that has several counters")
    add("--pattern", metavar="REGEX", help="for printed lines: with groups named loss, and step or epoch")
    add(
        "--first-step",
        type=int,
        choices=(0, 1),
        help="what a log calls its first step, if it does not show it",
    )
    add("--steps-per-epoch", type=int, metavar="N", help="to compare a log of steps with one of epochs")
    parser.epilog = "Like diff, it exits with 0 if the runs agree, 1 if they part, and 2 on bad input."


def run(args: argparse.Namespace) -> int:
    validation.amount("--tolerance", args.tolerance)
    if args.plot:
        require_picture("--plot", args.plot)
    if args.steps_per_epoch is not None:
        validation.whole_number("--steps-per-epoch", args.steps_per_epoch, least=1)
    paths, pattern = [args.base, *args.others], None if args.pattern is None else _compiled(args.pattern)
    curves = [read_curve(path, args.column, pattern, args.first_step, args.step_column) for path in paths]
    if args.column and not columns_called(args.column, [curve.column for curve in curves]):
        raise UsageError(
            f"--column names a log's training loss, and no log here has a column {args.column!r}"
        )
    if args.step_column and not columns_called(args.step_column, [c.step_column or "" for c in curves]):
        raise UsageError(f"no log here has a column {args.step_column!r}, which --step-column names")
    verdicts = [judge(curves[0], curve, args.tolerance, args.steps_per_epoch) for curve in curves[1:]]
    for curve in curves:
        for note in curve.notes:
            print(f"Note on {curve.name}: {note}")
    for curve, verdict in zip(curves[1:], verdicts, strict=True):
        print(f"{curves[0].name} and {curve.name}: {verdict.text}")

    runs = [curve for curve in curves if curve.config]
    if settings := differing_settings(runs):
        rows = [(name, *map(_shown, values)) for name, values in settings.items()]
        header = "settings that differ", *(run.name for run in runs)
        print("\n" + tabulate(rows, header, disable_numparse=True))
    elif len(runs) > 1:
        print("No setting differs.")
    agree = all(verdict.agrees for verdict in verdicts)
    for path, curve in zip(args.others, curves[1:], strict=True):
        names = f"{curves[0].name} and {curve.name}"
        if (args.base / CHECKPOINT).is_file() and (path / CHECKPOINT).is_file():
            try:
                print(f"\n{names}: {tensor_differences(args.base / CHECKPOINT, path / CHECKPOINT)}")
            except UsageError as error:  # The verdict is on the losses, and stands.
                print(f"\n{names}: no tensors are compared, since {error}")
        if difference := recorded_difference(args.base, path):
            print(f"\n{names}: {difference.verdict}")
            if difference.findings.first:
                print(difference.findings)
                agree &= not (difference.by_bits and difference.findings.largest_error > args.tolerance)
    if args.plot:
        save_plot(args.plot, [verdict.alignment for verdict in verdicts], args.tolerance)
        print(f"\nPlot: {args.plot}")
    return 0 if agree else 1


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UsageError(f"--pattern is not a regular expression: {error}") from None
    if "loss" not in compiled.groupindex and (compiled.groupindex or compiled.groups not in (1, 2)):
        raise UsageError(r"--pattern needs a group named loss, as in '(?P<step>\d+) train (?P<loss>\S+)'")
    return compiled


def _shown(value: Any) -> str:
    text = "-" if value is None else str(value)
    return text if len(text) <= 40 else f"{text[:18]}...{text[-18:]}"

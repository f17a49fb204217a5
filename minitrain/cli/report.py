"""`minitrain report`: one HTML page about one or more runs."""

import argparse
from pathlib import Path

from minitrain.cli.common.outputs import claim_file
from minitrain.files import write_text
from minitrain.report.page import MARK, render
from minitrain.report.stored_run import read_run
from minitrain.runs.folder import CONFIG


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder of them")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: report.html, in the folder if only one is given"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace FILE even if it is not a report")


def run(args: argparse.Namespace) -> int:
    folders = {folder.resolve(): folder for path in args.runs for folder in _run_folders(path)}
    runs = [read_run(folder) for folder in folders.values()]
    out: Path = args.out or (args.runs[0] if len(args.runs) == 1 else Path()) / "report.html"
    claim_file(out, args.overwrite, _is_report)
    write_text(out, render(runs))
    print(f"Report: {out}")
    return 0


def _run_folders(path: Path) -> list[Path]:
    """The run at `path`, or else the runs directly inside it, as in a tour's folder."""
    inside = [] if (path / CONFIG).exists() else sorted(config.parent for config in path.glob(f"*/{CONFIG}"))
    return inside or [path]


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return MARK.encode() in file.read(1024)

"""`minitrain course exam`: make a paper for each student, and mark the answers."""

import argparse
import secrets
from pathlib import Path

from minitrain.course.exam.marking import mark, write_marks
from minitrain.course.exam.papers import KEYS, KINDS, draw_papers, exam_files, read_papers
from minitrain.course.exam.rosters import read_roster
from minitrain.course.output import require_unused, write_folder
from minitrain.errors import UsageError, printable

_MARKS = Path("marks.csv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(dest="step", metavar="STEP", required=True)
    making = steps.add_parser("make", help="write a paper and a key for each student")
    making.add_argument("roster", type=Path, metavar="ROSTER", help="a CSV file with the columns id and name")
    making.add_argument("folder", type=Path, metavar="DIR")
    making.add_argument(
        "--seed", metavar="SECRET", help=f"16 characters or more; default: a new one, kept in {KEYS}"
    )
    making.add_argument("--id-column", metavar="NAME", help="the roster's column that tells students apart")
    kinds = f"which questions to ask, in order; default: {' '.join(KINDS)}"
    making.add_argument("--questions", nargs="+", choices=KINDS, default=[*KINDS], metavar="KIND", help=kinds)
    marking = steps.add_parser("mark", help="mark filled-in papers, or a filled-in answers.csv")
    marking.add_argument("folder", type=Path, metavar="DIR", help="what `make` wrote")
    marking.add_argument("answers", type=Path, nargs="+", metavar="ANSWERS", help="files or folders")
    marking.add_argument("--csv", type=Path, metavar="FILE", help=f"where the marks go (default: {_MARKS})")


def run(args: argparse.Namespace) -> None:
    {"make": _make, "mark": _mark}[args.step](args)


def _make(args: argparse.Namespace) -> None:
    seed = secrets.token_hex(16) if args.seed is None else args.seed
    roster = read_roster(args.roster, args.id_column)
    require_unused(args.folder)
    if "bug" in args.questions:
        print("Recording broken runs, which takes up to a few minutes.", flush=True)
    papers = draw_papers(roster, seed, [*dict.fromkeys(args.questions)])
    write_folder(args.folder, exam_files(papers, seed))
    print(f"Wrote {len(papers)} papers to {args.folder / 'papers'}. Give each student only their own.")
    print(f"Keep {args.folder / 'keys'} secret: it has the keys and the seed.")


def _mark(args: argparse.Namespace) -> None:
    out = args.csv or _MARKS
    if out.exists() and not args.csv:
        raise UsageError(f"{out} exists already; name the file to write or replace with --csv")
    if out.exists() and any(path.exists() and out.samefile(path) for path in args.answers):
        raise UsageError(f"{out} holds the answers, so it cannot take the marks")
    marks, strays = mark(read_papers(args.folder), args.answers)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_marks(marks, out)
    for one in marks:
        score = "no total" if one.total is None else f"{one.total}/{len(one.points)}"
        print(printable(f"{one.paper.student.id}: {score}  {'; '.join(one.notes)}".rstrip()))
    for stray in strays:
        print(printable(f"Not marked: {stray}"))
    print(f"Marks: {out}")

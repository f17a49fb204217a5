"""`minitrain course hunt`: list the hunts, write one, or tell its answer."""

import argparse
import difflib
import shlex
import textwrap
from pathlib import Path

from minitrain.course.gallery.bug import Bug
from minitrain.course.gallery.hunts import GALLERY, hunt_files, numbered
from minitrain.course.output import write_folder
from minitrain.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "number", type=int, nargs="?", metavar="NUMBER", help="without it, the hunts are listed"
    )
    parser.add_argument("folder", type=Path, nargs="?", metavar="DIR", help="default: hunt-NUMBER")
    parser.add_argument("--answer", action="store_true", help="print the bug, its story and its report")


def run(args: argparse.Namespace) -> None:
    if args.answer and (args.number is None or args.folder):
        raise UsageError("--answer takes a hunt's number, and no folder")
    if args.number is None:
        for number, bug in enumerate(GALLERY, start=1):
            print(f"{number:>2}  {bug.symptom}")
    elif args.answer:
        print(_answer(numbered(args.number)))
    else:
        folder = args.folder or Path(f"hunt-{args.number}")
        write_folder(folder, hunt_files(numbered(args.number)))
        print(
            f"Wrote hunt {args.number} to {folder}.\nNext: cd {shlex.quote(str(folder))} and read README.md"
        )


def _answer(bug: Bug) -> str:
    broken, sound = hunt_files(bug), hunt_files(bug, planted=False)
    cure: list[str] = []
    for name in (name for name in sound if broken[name] != sound[name]):
        wrong, right = broken[name].decode().split("\n"), sound[name].decode().split("\n")
        cure += difflib.unified_diff(wrong, right, name, name, lineterm="")
    story = textwrap.fill(" ".join(bug.story.split()), 100)
    return "\n\n".join([bug.description, story, f"The report: {bug.report}", "\n".join(["The cure:", *cure])])

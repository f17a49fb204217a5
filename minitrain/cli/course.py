"""`minitrain course`: list the assignments, make starters, grade submissions, and bundle for a platform."""

import argparse
import json
import shlex
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from minitrain.course.bundles import PLATFORMS, write_bundle
from minitrain.course.carrying import carried_sources
from minitrain.course.catalogue import assignments, find_assignment
from minitrain.course.gradebook import recorded
from minitrain.course.harness.failures import UNWRITTEN
from minitrain.course.harness.manifest import Assignment, CourseError
from minitrain.course.harness.score import Grade, Outcome, grade
from minitrain.course.starter import grader_files, starter_files, write_folder
from minitrain.errors import UsageError

_GRADEBOOK = Path("gradebook.csv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    def action(name: str, text: str) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=text, description=text)
        command.add_argument("id", metavar="ID", help="an id, number or name from `list`, or a folder")
        return command

    actions.add_parser("list", help="list the assignments")
    starter = action("starter", "write a folder for a student to work in")
    starter.add_argument("folder", type=Path, metavar="DIR")
    starter.add_argument("--solved", action="store_true", help="keep the reference solution in")
    carry = "use the student's own solutions from these earlier folders"
    starter.add_argument(
        "--carry", type=Path, nargs="+", action="extend", default=[], metavar="DIR", help=carry
    )

    grading = action("grade", "grade folders or archives")
    grading.add_argument("submissions", type=Path, nargs="+", metavar="SUBMISSION")
    grading.add_argument("--json", type=Path, metavar="FILE", help="write Gradescope's results.json")
    grading.add_argument("--csv", type=Path, metavar="FILE", help=f"the gradebook (for many: {_GRADEBOOK})")
    grading.add_argument("--task", action="append", metavar="TASK", help="grade only this; may be repeated")

    bundle = action("bundle", "write what a grading platform needs")
    bundle.add_argument("--for", dest="platform", choices=PLATFORMS, required=True)
    bundle.add_argument(
        "--out", type=Path, metavar="PATH", help="default: ID-PLATFORM, with .zip for Gradescope"
    )
    for command in (grading, bundle):
        command.add_argument("--seed", type=int, help="draw other test inputs than the starter's")


def run(args: argparse.Namespace) -> int:
    try:
        if args.action == "list":
            for assignment in assignments():
                points = sum(task.points for task in assignment.tasks)
                print(
                    f"{assignment.id:<17}{assignment.title} ({len(assignment.tasks)} tasks, {points} points)"
                )
        else:
            {"starter": _starter, "grade": _grade, "bundle": _bundle}[args.action](
                find_assignment(args.id), args
            )
    except CourseError as error:
        raise UsageError(str(error)) from error
    return 0


def _starter(assignment: Assignment, args: argparse.Namespace) -> None:
    carried = carried_sources(assignment, args.carry)
    write_folder(args.folder, starter_files(assignment, solved=args.solved, carried=carried))
    for name, source in sorted(carried.items()):
        print(f"Carried {name}")
        for number, task, function in UNWRITTEN.findall(source):
            print(f"  unfinished: {function}, in task {task} of assignment {number}")
    print(f"Wrote {assignment.id} to {args.folder}. Its README.md is the handout.")
    print(f"Next: cd {shlex.quote(str(args.folder))} && make test")


def _grade(assignment: Assignment, args: argparse.Namespace) -> None:
    many, tasks = len(args.submissions) > 1, assignment.select(args.task)
    _check_paths(args, many)

    def show(outcome: Outcome) -> None:
        if not many:
            print(outcome, flush=True)

    with tempfile.TemporaryDirectory(prefix="minitrain-starter-") as folder:
        write_folder(Path(folder), grader_files(assignment, starter_files(assignment)))
        starter = replace(assignment, folder=Path(folder))
        grades: Iterable[tuple[Path, Grade]]
        grades = ((path, grade(starter, path, tasks, args.seed, show)) for path in args.submissions)
        gradebook = args.csv or (_GRADEBOOK if many else None)
        for path, result in recorded(grades, tasks, gradebook) if gradebook else grades:
            if args.json:
                args.json.write_text(json.dumps(result.for_gradescope(), indent=2) + "\n")
            if result.refused and not many:
                raise UsageError(result.note)
            print(
                f"{path}: {result}  {result.note}".rstrip() if many else f"{result.note}\n{result}",
                flush=True,
            )
    if gradebook:
        print(f"Gradebook: {gradebook}")


def _check_paths(args: argparse.Namespace, many: bool) -> None:
    """Before the grading, which may take an hour."""
    if missing := [path for path in args.submissions if not path.exists()]:
        raise UsageError(f"there is no file or folder {missing[0]}")
    if many and args.json:
        raise UsageError("--json describes one submission; many go into a gradebook, named by --csv")
    if many and not args.csv and _GRADEBOOK.exists():
        raise UsageError(f"{_GRADEBOOK} exists already; name the file to write or replace with --csv")
    for output in filter(None, (args.json, args.csv)):
        if output.is_dir() or (output.exists() and any(map(output.samefile, args.submissions))):
            raise UsageError(f"{output} is a folder or a submission, so it cannot take the results")
        output.parent.mkdir(parents=True, exist_ok=True)


def _bundle(assignment: Assignment, args: argparse.Namespace) -> None:
    out = args.out or Path(f"{assignment.id}-{args.platform}{'.zip' * (args.platform == 'gradescope')}")
    write_bundle(assignment, args.platform, out, assignment.seed if args.seed is None else args.seed)
    print(f"Wrote {out}")
    if args.platform == "autolab":
        problems = ", ".join(f"{task.name} ({task.points})" for task in assignment.tasks)
        print(f"On the site, name the hand-in file handin.zip and add these problems: {problems}")

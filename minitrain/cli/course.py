"""`minitrain course`: list the assignments, make starters, grade submissions, bundle for a platform, set exams."""

import argparse
import shlex
import tempfile
import textwrap
from dataclasses import replace
from pathlib import Path

from minitrain.cli import course_exam, course_hunt
from minitrain.course.bundles import PLATFORMS, write_bundle
from minitrain.course.catalogue import assignments, find_assignment
from minitrain.course.checking import problems
from minitrain.course.gradebook import add_row, start_gradebook, write_report, write_uploads
from minitrain.course.harness.carrying import carry, describe
from minitrain.course.harness.manifest import ANSWERS, Assignment, CourseError
from minitrain.course.harness.score import Grade, Outcome, grade
from minitrain.course.output import write_folder
from minitrain.course.starter import grader_files, starter_files
from minitrain.course.starter_sources import KEY
from minitrain.course.students import Student, by_student
from minitrain.errors import RunError, UsageError, printable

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
    earlier = "use the student's own solutions from these earlier folders"
    starter.add_argument(
        "--carry", type=Path, nargs="+", action="extend", default=[], metavar="DIR", help=earlier
    )

    grading = action("grade", "grade folders or archives")
    grading.add_argument("submissions", type=Path, nargs="+", metavar="SUBMISSION")
    grading.add_argument("--json", type=Path, metavar="FILE", help="write Gradescope's results.json")
    grading.add_argument("--csv", type=Path, metavar="FILE", help=f"the gradebook (for many: {_GRADEBOOK})")
    kept = "keep each submission's messages, results and answers here (for many: beside the gradebook)"
    grading.add_argument("--results", type=Path, metavar="DIR", help=kept)
    grading.add_argument("--task", action="append", metavar="TASK", help="grade only this; may be repeated")

    action("key", "print the answers to the written questions, with a rubric")
    action(
        "check", "check that the starter scores 0, the solution everything, and planted mistakes are named"
    )

    bundle = action("bundle", "write what a grading platform needs")
    bundle.add_argument("--for", dest="platform", choices=PLATFORMS, required=True)
    bundle.add_argument(
        "--out", type=Path, metavar="PATH", help="default: ID-PLATFORM, with .zip for Gradescope"
    )
    course_hunt.add_arguments(actions.add_parser("hunt", help="hand out a copy with a real bug to find"))
    course_exam.add_arguments(actions.add_parser("exam", help="make and mark exams that differ by student"))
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
        elif args.action == "hunt":
            course_hunt.run(args)
        elif args.action == "exam":
            course_exam.run(args)
        else:
            actions = {"starter": _starter, "grade": _grade, "bundle": _bundle, "key": _key, "check": _check}
            actions[args.action](find_assignment(args.id), args)
    except CourseError as error:
        raise UsageError(str(error)) from error
    return 0


def _starter(assignment: Assignment, args: argparse.Namespace) -> None:
    files = starter_files(assignment, solved=args.solved)
    carried = carry(assignment, files, args.carry) if args.carry else {}
    write_folder(args.folder, files | carried)
    if carried:
        print(describe(assignment, carried))
    print(f"Wrote {assignment.id} to {args.folder}. Its README.md is the handout.")
    print(f"Next: cd {shlex.quote(str(args.folder))} && make test")


def _key(assignment: Assignment, args: argparse.Namespace) -> None:
    if not (assignment.folder / KEY).is_file():
        raise UsageError(f"{assignment.folder} has no {KEY}")
    print((assignment.folder / KEY).read_text(encoding="utf-8-sig"), end="")


def _check(assignment: Assignment, args: argparse.Namespace) -> None:
    failures = 0
    for claim, problem in problems(assignment):
        print(
            f"FAIL  {claim}\n{textwrap.indent(problem, ' ' * 6)}" if problem else f"pass  {claim}", flush=True
        )
        failures += bool(problem)
    if failures:
        raise RunError(f"{assignment.id} failed {failures} of its checks")


def _grade(assignment: Assignment, args: argparse.Namespace) -> None:
    students, tasks = by_student(args.submissions), assignment.select(args.task)
    many = len(students) > 1
    gradebook = args.csv or (_GRADEBOOK if many else None)
    results = args.results or (
        gradebook.with_name(f"{gradebook.stem}-results") if gradebook and many else None
    )
    _check_paths(args, many, results)
    names: set[str] = set()
    graded: list[tuple[Student, Grade]] = []

    def show(outcome: Outcome) -> None:
        if not many:
            print(outcome, flush=True)

    with tempfile.TemporaryDirectory(prefix="minitrain-starter-") as folder:
        write_folder(Path(folder), grader_files(assignment, starter_files(assignment)))
        starter = replace(assignment, folder=Path(folder))
        if gradebook:
            start_gradebook(tasks, gradebook)
        for student in students:
            result = grade(starter, student.paths, tasks, args.seed, show)
            graded.append((student, result))
            if gradebook:
                add_row(student, result, tasks, gradebook)
            if args.json:
                result.write_results(args.json)
            if results:
                write_report(student, result, results, names)
            elif result.answers:
                print(f"\n{ANSWERS}:\n{result.answers_text}")
            if result.refused and not many:
                raise UsageError(result.note)
            line = printable(f"{student.paths[0]}: {result}  {result.note}".rstrip())
            print(line if many else f"{result.note}\n{result}", flush=True)
    if gradebook:
        print(f"Gradebook: {gradebook}")
    if results:
        print(f"Messages, results and answers: {results}")
        for path in write_uploads(graded, assignment.id, results):
            print(f"To import into {path.stem.title()}: {path}")
    if versions := [result.other_version for _, result in graded if result.other_version]:
        needed = " and ".join(sorted({*versions}))
        raise UsageError(
            f"{len(versions)} of the hand-ins have no score; install minitrain {needed} to grade those"
        )


def _check_paths(args: argparse.Namespace, many: bool, results: Path | None) -> None:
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
    if results:
        results.mkdir(parents=True, exist_ok=True)


def _bundle(assignment: Assignment, args: argparse.Namespace) -> None:
    out = args.out or Path(f"{assignment.id}-{args.platform}{'.zip' * (args.platform == 'gradescope')}")
    write_bundle(assignment, args.platform, out, assignment.seed if args.seed is None else args.seed)
    print(f"Wrote {out}")
    if args.platform in ("github", "classroom") and any(task.is_hidden for task in assignment.tasks):
        print(
            "Students can read a repository, so the hidden tasks are left out; grade those with `course grade`."
        )
    if args.platform == "autolab":
        problems = ", ".join(f"{task.name} ({task.points})" for task in assignment.tasks)
        print("The autograding image needs make, and Python 3.10 or later with venv.")
        print(f"On the site, name the hand-in file handin.zip and add these problems: {problems}")

"""`python -m harness ACTION`: what a starter's Makefile and the platforms' scripts call."""

import argparse
import io
import json
import sys
from pathlib import Path

from .carrying import carry_into
from .failures import ROOT
from .hints import on_request, revealed
from .manifest import ANSWERS, Assignment, CourseError, read_assignment
from .score import Grade, Outcome, grade, run_tasks
from .submission import pack


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m harness")
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("score", help="test this folder").add_argument("tasks", nargs="*")
    actions.add_parser("hint", help="show a task's hints").add_argument("tasks", nargs="*")
    actions.add_parser("reveal", help="show the answer to the lecture notes' question")
    carrying = actions.add_parser("carry", help="build on your own solutions to earlier assignments")
    carrying.add_argument("folders", type=Path, nargs="*")
    actions.add_parser("handin", help="pack the graded files and answers.md into handin.zip")
    grading = actions.add_parser("grade", help="test a submission, taking this folder as the clean starter")
    grading.add_argument("submission", type=Path)
    grading.add_argument("tasks", nargs="*")
    grading.add_argument("--seed", type=int)
    grading.add_argument("--gradescope", type=Path, metavar="FILE", help="write results.json")
    grading.add_argument("--autolab", action="store_true", help="end with a line of scores")
    args = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        return _run(read_assignment(ROOT), args)
    except (CourseError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run(assignment: Assignment, args: argparse.Namespace) -> int:
    if args.action == "handin":
        print(f"Wrote handin.zip with {', '.join(pack(assignment, ROOT / 'handin.zip'))}")
    elif args.action == "hint":
        print(on_request(assignment, args.tasks))
    elif args.action == "reveal":
        print(revealed())
    elif args.action == "carry":
        print(carry_into(assignment, args.folders))
    else:
        return _score(assignment, args)
    return 0


def _show(outcome: Outcome) -> None:
    """Students read this output, so a task that is not visible keeps its reasons to itself."""
    is_secret = outcome.failure and outcome.task.visibility != "visible"
    print(Outcome(outcome.task, "The details are hidden.") if is_secret else outcome)


def _score(assignment: Assignment, args: argparse.Namespace) -> int:
    tasks = assignment.select(args.tasks)
    print(f"Assignment {assignment.number}: {assignment.title}\n")
    if args.action == "score":
        hidden, result = [task for task in tasks if task.is_hidden], Grade()
        if hidden:
            points, names = sum(task.points for task in hidden), ", ".join(task.name for task in hidden)
            result.note = f"Only the grader has the tests for another {points} points: {names}"
        for outcome in run_tasks(assignment, ROOT, [task for task in tasks if not task.is_hidden]):
            result.outcomes.append(outcome)
            print(outcome)
    else:
        result = grade(assignment, [args.submission], tasks, args.seed, _show)
        if args.gradescope:
            args.gradescope.parent.mkdir(parents=True, exist_ok=True)
            result.write_results(args.gradescope)
        if result.other_version:
            raise CourseError(result.note)
        if result.answers and args.autolab:
            print(f"\n{ANSWERS}:\n{result.answers_text}")
    print(f"{result.note}\n{result}")
    if args.action == "score" or not (args.gradescope or args.autolab):
        return int(any(outcome.failure for outcome in result.outcomes))
    if args.autolab:
        print(json.dumps({"scores": {outcome.task.name: outcome.score for outcome in result.outcomes}}))
    return 0  # To these two platforms, any other status means that the grader itself broke.


if __name__ == "__main__":
    raise SystemExit(main())

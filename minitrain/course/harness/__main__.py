"""`python -m harness {score,handin,grade}`: what a starter's Makefile and the platforms' scripts call."""

import argparse
import io
import json
import sys
from pathlib import Path

from .failures import ROOT
from .manifest import Assignment, CourseError, read_assignment
from .score import Grade, grade, run_tasks
from .submission import pack


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m harness")
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("score", help="test this folder").add_argument("tasks", nargs="*")
    actions.add_parser("handin", help="pack the graded files into handin.zip")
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
    except CourseError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run(assignment: Assignment, args: argparse.Namespace) -> int:
    if args.action == "handin":
        pack(assignment, ROOT / "handin.zip")
        print(f"Wrote handin.zip with {', '.join(assignment.graded_files)}")
        return 0
    tasks = assignment.select(args.tasks)
    print(f"Assignment {assignment.number}: {assignment.title}\n")
    if args.action == "score":
        result = Grade()
        for outcome in run_tasks(assignment, ROOT, tasks):
            result.outcomes.append(outcome)
            print(outcome)
    else:
        result = grade(assignment, args.submission, tasks, args.seed, print)
    print(f"{result.note}\n{result}")
    if args.action == "grade" and args.gradescope:
        args.gradescope.parent.mkdir(parents=True, exist_ok=True)
        args.gradescope.write_text(json.dumps(result.for_gradescope(), indent=2))
    elif args.action == "grade" and args.autolab:
        print(json.dumps(result.for_autolab()))
    else:
        return int(any(outcome.failure for outcome in result.outcomes))
    return 0  # To these two platforms, any other status means that the grader itself broke.


if __name__ == "__main__":
    raise SystemExit(main())

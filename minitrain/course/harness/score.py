"""Run each task in a process of its own, and judge it by the report that pytest leaves, never by its output."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .failures import NOT_WRITTEN, printable
from .hints import HINT
from .manifest import ANSWERS, SEED_VARIABLE, Assignment, CourseError, Task
from .processes import watch
from .submission import NoGradedFile, read_submission
from .versions import is_the_students, other_version, refusal

REPORT_VARIABLE = "COURSE_REPORT"
_MESSAGE_CHARACTERS = 4000


@dataclass(frozen=True)
class Outcome:
    task: Task
    failure: str  # Empty if every test passed.
    posted: Sequence[dict[str, Any]] = ()  # Entries for the leaderboard.

    @property
    def score(self) -> int:
        return 0 if self.failure else self.task.points

    def __str__(self) -> str:
        task, verdict = self.task, "FAIL" if self.failure else "pass"
        line = f"{verdict}  {task.name:<14}{self.score:>3}/{task.points:<3} {task.title}"
        return f"{line}\n{textwrap.indent(self.failure, ' ' * 6)}\n" if self.failure else line


@dataclass
class Grade:
    outcomes: list[Outcome] = field(default_factory=list)
    note: str = ""  # About the submission as a whole.
    refused: bool = False  # Whether it could not be read at all.
    other_version: str = ""  # The version that it needs, if it was refused for that. It then has no score.
    seconds: float = 0.0
    answers: bytes = b""  # The student's answers.md, unless it is missing or as the starter had it.

    @property
    def answers_text(self) -> str:
        return printable(self.answers.decode("utf-8-sig", errors="replace").replace("\r\n", "\n"))

    @property
    def score(self) -> int:
        return sum(outcome.score for outcome in self.outcomes)

    def __str__(self) -> str:
        if self.other_version:
            return "No score"
        return f"Score: {self.score}/{sum(outcome.task.points for outcome in self.outcomes)}"

    def for_gradescope(self) -> dict[str, Any]:
        if self.other_version:
            return {"output": self.note, "output_format": "text"}
        tests = [
            {
                "name": f"{outcome.task.name}: {outcome.task.title}",
                "number": str(number),
                "score": outcome.score,
                "max_score": outcome.task.points,
                "status": "failed" if outcome.failure else "passed",
                "output": outcome.failure,
                "output_format": "text",
                "visibility": outcome.task.visibility,
            }
            for number, outcome in enumerate(self.outcomes, 1)
        ]
        whole = {"score": self.score, "execution_time": round(self.seconds), "output": self.note}
        whole |= {"extra_data": {"answers": self.answers_text}}
        if posted := [entry for outcome in self.outcomes for entry in outcome.posted]:
            whole |= {"leaderboard": posted}
        return whole | {"output_format": "text", "stdout_visibility": "hidden", "tests": tests}

    def write_results(self, path: Path) -> None:
        path.write_text(json.dumps(self.for_gradescope(), indent=2) + "\n")


def grade(
    starter: Assignment,
    submission: Sequence[Path],
    tasks: Sequence[Task],
    seed: int | None = None,
    show: Callable[[Outcome], None] = lambda outcome: None,
) -> Grade:
    """Lay the submission's graded files, and nothing else of it, over a copy of a clean starter."""
    answers, about_answers = _read_answers(starter, submission)
    try:
        files = read_submission(submission, starter.graded_files)
    except CourseError as error:
        not_run = [Outcome(task, "Not run.") for task in tasks]
        return Grade(not_run, printable(str(error)), refused=True, answers=answers)
    version = other_version(starter, files)
    missing = [name for name in starter.graded_files if name not in files]
    notes = [f"Not in the submission: {', '.join(missing)}" if missing else "", about_answers]
    result = Grade(note=printable(". ".join(filter(None, notes))), answers=answers)
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="minitrain-grade-", ignore_cleanup_errors=True) as temporary:
        root = Path(temporary, "work").resolve()
        shutil.copytree(starter.folder, root, ignore=shutil.ignore_patterns(".*"))
        for name, content in files.items():
            (root / name).write_bytes(content)
        for outcome in run_tasks(starter, root, tasks, seed):
            if not version:
                show(outcome)
            elif outcome.failure and not is_the_students(outcome.failure, outcome.task, starter, files):
                return Grade([], refusal(version, starter), True, version, answers=answers)
            result.outcomes.append(outcome)
    for outcome in result.outcomes if version else ():  # Only now is it certain that they stand.
        show(outcome)
    result.seconds = time.monotonic() - start
    return result


def _read_answers(starter: Assignment, submission: Sequence[Path]) -> tuple[bytes, str]:
    """The written answers, and what is wrong with them, which never costs the code its points."""
    try:
        answers = read_submission(submission, [ANSWERS])[ANSWERS]
    except NoGradedFile:
        return b"", ""
    except CourseError as error:
        return b"", f"{ANSWERS} was not read: {error}"
    blank = starter.folder / ANSWERS
    return b"" if blank.is_file() and blank.read_bytes().split() == answers.split() else answers, ""


def run_tasks(
    assignment: Assignment, root: Path, tasks: Sequence[Task], seed: int | None = None
) -> Iterator[Outcome]:
    failed: set[str] = set()
    for task in tasks:
        failure, posted = _run(task, root, assignment.seed if seed is None else seed, assignment.task_seconds)
        if failure:
            failed.add(task.name)
            if (earlier := [name for name in task.needs if name in failed]) and NOT_WRITTEN not in failure:
                symptom = failure.partition(HINT)[0]  # The hint would mislead.
                failure = f"This task builds on task {earlier[0]}, which fails too: start there.\n{symptom}"
        yield Outcome(task, failure, posted)


def _run(task: Task, root: Path, seed: int, seconds: float) -> tuple[str, list[dict[str, Any]]]:
    """Why the task fails, or nothing; and what it posted."""
    with tempfile.TemporaryDirectory(prefix="minitrain-task-", ignore_cleanup_errors=True) as temporary:
        report = Path(temporary, "report.json")
        ignored = ("PYTEST_", "PYTHONOPTIMIZE", "PYTHONDONTWRITEBYTECODE")
        env = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
        env |= {REPORT_VARIABLE: str(report), SEED_VARIABLE: str(seed), "TMPDIR": temporary}
        env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONUTF8": "1"}
        process = subprocess.Popen(
            [sys.executable, "-m", "pytest", "-x", "-s", "-p", "no:cacheprovider", task.tests],
            cwd=root,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        status, errors = watch(process, seconds)
        if status is None:
            return f"Stopped at the time limit of {seconds:g} s. Look for a loop that never ends.", []
        try:
            summary = json.loads(report.read_text(encoding="utf-8"))
            complete = status == 0 and 0 < summary["collected"] == summary["passed"]
            failure, posted = str(summary["failure"]), list(summary["posted"])
        except (OSError, ValueError, KeyError, TypeError):
            complete, failure, posted = False, "", []
    if not failure and not complete:
        failure = f"The tests did not run to their end: Python exited or crashed (status {status}).\n"
        failure += errors[:1500]
    return printable(failure.strip())[:_MESSAGE_CHARACTERS], posted

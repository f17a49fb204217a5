"""Hints come in two sizes: a line after a failed attempt, and the long ones of hints.md on request."""

import re

from .failures import ROOT
from .manifest import Assignment, CourseError, Task

HINTS = "harness/hints.md"
ANSWER = "harness/lecture-answer.txt"
HINT = "\nHint: "


def sections(markdown: str) -> dict[str, str]:
    """The text under each second-level heading."""
    parts = re.split(r"^## +(.*?)\s*$", markdown, flags=re.MULTILINE)
    return {heading: text.strip("\n") for heading, text in zip(parts[1::2], parts[2::2], strict=True)}


def after_a_failure(task: Task) -> str:
    more = f"For more, run: make hint TASK={task.name}" if _long_hint(task) else ""
    return HINT + "\n".join(filter(None, [task.hint, more])) if task.hint or more else ""


def on_request(assignment: Assignment, names: list[str]) -> str:
    if not names:
        tasks = ", ".join(task.name for task in assignment.tasks)
        raise CourseError(
            f"name a task, as in `make hint TASK={assignment.tasks[0].name}`; there are {tasks}"
        )
    return "\n\n".join(
        f"{task.name}: {task.title}\n\n"
        + ("\n\n".join(filter(None, [task.hint, _long_hint(task)])) or "No hints.")
        for task in assignment.select(names)
    )


def revealed() -> str:
    """What a real run gave for the question that the lecture notes ask students to predict."""
    if not (ROOT / ANSWER).is_file():
        raise CourseError("this assignment has no lecture notes with a question to predict")
    return (ROOT / ANSWER).read_text(encoding="utf-8-sig").rstrip()


def _long_hint(task: Task) -> str:
    path = ROOT / HINTS
    return sections(path.read_text(encoding="utf-8")).get(task.name, "") if path.is_file() else ""

"""One CSV row for each submission."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from minitrain.course.harness.manifest import Task
from minitrain.course.harness.score import Grade
from minitrain.spreadsheet import as_text


def recorded(
    grades: Iterable[tuple[Path, Grade]], tasks: Sequence[Task], path: Path
) -> Iterator[tuple[Path, Grade]]:
    """Pass the grades on, writing each as it comes, so that an interrupted run keeps what it has done."""
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        table = csv.writer(file)
        table.writerow(["submission", *(task.name for task in tasks), "total", "note"])
        for submission, grade in grades:
            scores = [outcome.score for outcome in grade.outcomes]
            table.writerow([as_text(str(submission)), *scores, grade.score, as_text(grade.note)])
            file.flush()
            yield submission, grade

"""What grading leaves behind: a CSV row for each submission, and a folder with all that there is to say of it."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from minitrain.course.harness.manifest import ANSWERS, Task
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


def keep(submission: Path, grade: Grade, results: Path, used: set[str]) -> None:
    """Write into a folder of `results` that is named after the submission, and unlike those in `used`."""
    # Where every file is called handin.zip, the student's name is in the folder's.
    path = submission.resolve()
    name = path.name if path.is_dir() else path.stem
    if name == "handin" and not path.is_dir():
        name = f"{path.parent.name}-{name}"
    stem = name = re.sub(r"[^\w-]+", "_", name)[:100]
    copies = 1
    while name.lower() in used:
        copies += 1
        name = f"{stem}-{copies}"
    used.add(name.lower())
    folder = results / name
    folder.mkdir(exist_ok=True)
    report = "\n".join([f"{submission}\n", *map(str, grade.outcomes), grade.note, f"{grade}\n"])
    (folder / "report.txt").write_text(report, encoding="utf-8", errors="backslashreplace")
    grade.write_results(folder / "results.json")
    if grade.answers:
        (folder / ANSWERS).write_bytes(grade.answers)
    else:
        (folder / ANSWERS).unlink(missing_ok=True)  # An earlier grading's.

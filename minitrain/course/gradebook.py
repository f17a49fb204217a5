"""What grading leaves behind: a CSV row for each student, and a folder with all that there is to say of the work."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from minitrain.course.harness.manifest import ANSWERS, Task
from minitrain.course.harness.score import Grade
from minitrain.course.students import Student
from minitrain.errors import printable
from minitrain.spreadsheet import as_text


def start_gradebook(tasks: Sequence[Task], path: Path) -> None:
    header = ["submission", *(task.name for task in tasks), "total", "note", "student", "id", "late"]
    write_csv(path, [header])


def add_row(student: Student, grade: Grade, tasks: Sequence[Task], path: Path) -> None:
    """Each row is written as it comes, so that an interrupted run keeps what it has done."""
    points = [*(outcome.score for outcome in grade.outcomes), grade.score]
    scores = [""] * (len(tasks) + 1) if grade.other_version else points
    late = {True: "yes", False: "no", None: ""}[student.is_late]
    row = [cell(str(student.paths[0])), *scores, cell(grade.note), cell(student.name), student.id, late]
    write_csv(path, [row], mode="a")


def write_uploads(grades: Sequence[tuple[Student, Grade]], title: str, results: Path) -> list[Path]:
    """The totals in the columns that Canvas or Moodle imports. Work that was not graded is left out."""
    canvas = [["Student", "ID", "SIS User ID", "SIS Login ID", "Section", cell(title)]]
    moodle = [["Identifier", "Full name", "Grade", "Last modified (grade)"]]
    for student, grade in grades:
        if student.platform == "canvas" and not grade.refused:
            canvas.append([cell(student.name), student.id, "", "", "", str(grade.score)])
        elif student.platform == "moodle" and not grade.refused:
            moodle.append([f"Participant {student.id}", cell(student.name), str(grade.score), "-"])
    tables = {results / "canvas.csv": canvas, results / "moodle.csv": moodle}
    for path, rows in tables.items():
        path.unlink(missing_ok=True)  # An earlier grading's.
        if rows[1:]:
            write_csv(path, rows)
    return [path for path, rows in tables.items() if rows[1:]]


def write_report(student: Student, grade: Grade, results: Path, used: set[str]) -> None:
    """Write into a folder of `results` that is named after the student, and unlike those in `used`."""
    stem = name = re.sub(r"[^\w-]+", "_", "_".join(filter(None, [student.name, student.id])))[:100]
    copies = 1
    while name.lower() in used:
        copies += 1
        name = f"{stem}-{copies}"
    used.add(name.lower())
    folder = results / name
    folder.mkdir(exist_ok=True)
    paths = [printable(str(path)) for path in student.paths]
    report = "\n".join([*paths, "", *map(str, grade.outcomes), grade.note, f"{grade}\n"])
    (folder / "report.txt").write_text(report, encoding="utf-8", errors="backslashreplace")
    grade.write_results(folder / "results.json")
    if grade.answers:
        (folder / ANSWERS).write_bytes(grade.answers)
    else:
        (folder / ANSWERS).unlink(missing_ok=True)  # An earlier grading's.


def write_csv(path: Path, rows: Iterable[Sequence[object]], mode: str = "w") -> None:
    with path.open(mode, newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def cell(text: str) -> str:
    """Users' text that neither a spreadsheet nor a terminal will obey."""
    return as_text(printable(text))

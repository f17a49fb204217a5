"""Whose files are these? Canvas and Moodle put the student's name and id into the names of what they download."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from minitrain.course.harness.submission import CANVAS, MOODLE


@dataclass
class Student:
    name: str
    paths: list[Path]
    platform: str = ""
    id: str = ""  # Canvas's user id, or Moodle's participant number.
    is_late: bool | None = None  # Only Canvas's names tell.


def by_student(paths: Sequence[Path]) -> list[Student]:
    """All files of one student on a platform are one submission. Any other path is a submission by itself."""
    paths = [inner for path in paths for inner in _download_or_itself(path)]
    # Canvas numbers every file, so hw_3_2025_ana.zip and hw_3_2025_bo.zip are not its names.
    numbers = Counter(match["file"] for path in {*paths} if (match := CANVAS.match(path.name)))
    students: dict[object, Student] = {}
    for index, path in enumerate(paths):
        canvas = CANVAS.match(path.name)
        if moodle := MOODLE.match(path.name) or MOODLE.match(path.resolve().parent.name):
            found = Student(moodle["student"], [], "moodle", moodle["id"])
        elif canvas and numbers[canvas["file"]] == 1:
            found = Student(canvas["student"], [], "canvas", canvas["id"], bool(canvas["late"]))
        else:
            found = Student(_name(path.resolve()), [])
        student = students.setdefault((found.platform, found.id) if found.id else index, found)
        student.paths.append(path)
        student.is_late = student.is_late or found.is_late
    return list(students.values())


def _download_or_itself(path: Path) -> list[Path]:
    """A folder with the files of several students is a whole class's download."""
    inside = sorted(p for p in path.iterdir() if not p.name.startswith(".")) if path.is_dir() else []
    ids = {match["id"] for p in inside if (match := MOODLE.match(p.name) or CANVAS.match(p.name))}
    is_working_folder = (path / "minitrain").is_dir() or (path / "assignment.ini").is_file()
    return inside if len(ids) > 1 and not is_working_folder else [path]


def _name(path: Path) -> str:
    """Where every file is called handin.zip, the student's name is the folder's."""
    return path.name if path.is_dir() else path.parent.name if path.stem == "handin" else path.stem

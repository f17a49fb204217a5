"""An assignment's assignment.ini: its tasks, and for each the functions, tests, points and hint."""

import configparser
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

MANIFEST = "assignment.ini"
ANSWERS = "answers.md"
HIDDEN = "hidden/"  # Tests in this folder are in the grader, and in no starter.
SEED_VARIABLE = "COURSE_SEED"

_LISTS = ("include", "lend", "withhold", "support", "given")
_TEXTS = ("hours", "experiment", "experiment_prints")
_ASSIGNMENT_KEYS = ("number", "name", "title", "seed", "task_seconds", "wait_seconds", *_LISTS, *_TEXTS)
_TASK_KEYS = ("title", "points", "functions", "files", "tests", "needs", "hint", "visibility")
_VISIBILITIES = ("visible", "hidden", "after_due_date", "after_published")  # Gradescope's.


class CourseError(ValueError):
    """A manifest or a submission that cannot be used."""


@dataclass(frozen=True)
class Task:
    name: str
    title: str
    points: int
    functions: tuple[tuple[str, str], ...]  # (file, dotted name); none if it measures other tasks' code.
    files: tuple[str, ...]  # Those that the student writes from nothing.
    tests: str
    needs: tuple[str, ...]
    hint: str
    visibility: str

    @property
    def is_hidden(self) -> bool:
        return self.tests.startswith(HIDDEN)


@dataclass(frozen=True)
class Assignment:
    folder: Path
    number: int
    name: str
    title: str
    tasks: tuple[Task, ...]
    seed: int
    task_seconds: float
    wait_seconds: float  # How long a rank waits for another before calling it a deadlock.
    include: tuple[str, ...]  # Files that nothing imports by name, but that the starter needs.
    lend: tuple[str, ...]  # Files to leave whole: helpers, or a later answer that this one needs.
    withhold: tuple[str, ...]  # Files that would give the answers away.
    support: tuple[str, ...]  # Modules shared by several assignments' tests.
    given: tuple[str, ...]  # Answers, as FILE or FILE::NAME, that earlier starters cannot run without.
    contracts: dict[str, str]  # The docstring that a function has in a starter.
    hours: str
    experiment: str  # A short form of the handout's, as a shell command.
    experiment_prints: str  # A regular expression.

    @property
    def id(self) -> str:
        return f"{self.number}-{self.name}"

    @property
    def graded_files(self) -> list[str]:
        return sorted({file for task in self.tasks for file, _ in task.functions} | self.whole_files)

    @property
    def whole_files(self) -> set[str]:
        return {file for task in self.tasks for file in task.files}

    def functions_in(self, path: str) -> list[str]:
        return [name for task in self.tasks for file, name in task.functions if file == path]

    def select(self, names: list[str] | None) -> list[Task]:
        """The tasks of these names, or all of them."""
        known = [task.name for task in self.tasks]
        if unknown := [name for name in names or () if name not in known]:
            raise CourseError(f"there is no task {unknown[0]!r}; the tasks are {', '.join(known)}")
        return [task for task in self.tasks if not names or task.name in names]


def read_assignment(folder: Path) -> Assignment:
    path = folder / MANIFEST
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(path.read_text(encoding="utf-8-sig"))
        head = parser["assignment"]
        _require_known(head, _ASSIGNMENT_KEYS)
        tasks = tuple(
            _task(parser[name]) for name in parser.sections() if name not in ("assignment", "contracts")
        )
        assignment = Assignment(
            folder=folder.resolve(),
            number=int(head["number"]),
            name=_word(head["name"]),
            title=head["title"],
            tasks=tasks,
            seed=int(head.get("seed", "0")),
            task_seconds=float(head.get("task_seconds", "60")),
            wait_seconds=float(head.get("wait_seconds", "10")),
            contracts=_contracts(parser, tasks),
            hours=head.get("hours", ""),
            experiment=head.get("experiment", ""),
            experiment_prints=head.get("experiment_prints", ""),
            **{key: _paths(head.get(key, "")) for key in _LISTS},
        )
        assignment.select([name for task in assignment.tasks for name in task.needs])
        if not assignment.graded_files:
            raise ValueError("no task names a function or a file")
    except KeyError as error:
        raise CourseError(f"{path}: {error} is missing") from error
    except (OSError, ValueError, configparser.Error) as error:
        raise CourseError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    return assignment


def _task(section: configparser.SectionProxy) -> Task:
    kind, _, name = section.name.partition(" ")
    if kind != "task":
        raise ValueError(f"[{section.name}] should be [assignment], [contracts] or [task NAME]")
    _require_known(section, _TASK_KEYS)
    visibility = section.get(
        "visibility", "after_published" if section["tests"].startswith(HIDDEN) else "visible"
    )
    if visibility not in _VISIBILITIES:
        raise ValueError(f"the visibility of task {name} must be one of {', '.join(_VISIBILITIES)}")
    functions = [entry.partition("::") for entry in section.get("functions", "").split()]
    if not all(function for _, _, function in functions):
        raise ValueError(
            f"write the functions of task {name} as FILE::NAME, or name a whole file under `files`"
        )
    if int(section["points"]) < 0:
        raise ValueError(f"task {name} has negative points")
    return Task(
        name=_word(name),
        title=section["title"],
        points=int(section["points"]),
        functions=tuple((_path(file), function) for file, _, function in functions),
        files=_paths(section.get("files", "")),
        visibility=visibility,
        tests=_path(section["tests"]),
        needs=tuple(section.get("needs", "").split()),
        hint=" ".join(section.get("hint", "").split()),
    )


def _contracts(parser: configparser.ConfigParser, tasks: tuple[Task, ...]) -> dict[str, str]:
    if "contracts" not in parser:
        return {}
    section, names = parser["contracts"], [name for task in tasks for _, name in task.functions]
    _require_known(section, [name.lower() for name in names])
    return {name: section[name].strip() for name in names if name in section}


def _require_known(section: configparser.SectionProxy, known: Sequence[str]) -> None:
    """A mistyped `withhold` would hand out the answers."""
    for key in section:
        if key not in known:
            likely = difflib.get_close_matches(key, known, 1)
            advice = f"did you mean {likely[0]}?" if likely else f"it takes {', '.join(known)}"
            raise ValueError(f"[{section.name}] has no key {key!r}; {advice}")


def _word(name: str) -> str:
    """Names go into commands, file names and `pytest -k`, so they are kept plain."""
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"the name {name!r} must be lower-case letters, digits and underscores")
    return name


def _paths(text: str) -> tuple[str, ...]:
    return tuple(_path(name) for name in text.split())


def _path(name: str) -> str:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise ValueError(f"{name} is outside the assignment")
    return name

"""Make an assignment's starter from the package's own source, so that the two cannot drift apart."""

import importlib.metadata
import json
import re
from pathlib import Path, PurePosixPath

from minitrain import __version__
from minitrain.course import catalogue
from minitrain.course.harness.carrying import EARLIER
from minitrain.course.harness.hints import ANSWER, HINTS, sections
from minitrain.course.harness.manifest import ANSWERS, HIDDEN, MANIFEST, Assignment
from minitrain.course.harness.versions import STAMP, VERSION
from minitrain.course.output import render
from minitrain.course.starter_sources import LECTURE, MISTAKES, PACKAGE, earlier_work, package_for
from minitrain.errors import UsageError

Files = dict[str, bytes]

_COURSE = Path(__file__).parent


def starter_files(assignment: Assignment, *, solved: bool = False, hidden: bool = False) -> Files:
    """Everything in the starter's folder, by path."""
    folder = assignment.folder
    if not (folder / "handout.md").is_file():
        raise UsageError(f"{folder} has no handout.md; give an assignment's id, not a starter")
    if missing := [task.tests for task in assignment.tasks if not (folder / task.tests).is_file()]:
        raise UsageError(f"the manifest of {assignment.id} names {missing[0]}, which does not exist")
    own = {f"tests/{name}": catalogue.HOME / "support" / name for name in assignment.support}
    copied = [folder / MANIFEST, *folder.glob("*.py"), *folder.glob("tests/*.*")]
    if hidden:
        copied += folder.glob(f"{HIDDEN}*.*")
    copied += [folder / task.tests for task in assignment.tasks if not task.is_hidden]
    copied += [folder / name for name in assignment.include if not name.endswith(".py")]
    own |= {path.relative_to(folder).as_posix(): path for path in copied}
    unwanted = (MISTAKES, *assignment.graded_files, *assignment.withhold)
    files = {name: path.read_bytes() for name, path in own.items() if name not in unwanted}

    users = {name: text.decode("utf-8-sig") for name, text in files.items() if name.endswith(".py")}
    package = package_for(assignment, users, solved)
    files |= {name: text.encode() for name, text in package.items()}
    for inner in {PurePosixPath(name).parent for name in package if name.startswith("minitrain/")}:
        data = [path for path in (PACKAGE.parent / inner).glob("*.*") if path.suffix in (".h5", ".txt")]
        files |= {f"{inner}/{path.name}": path.read_bytes() for path in data}
    files |= {f"harness/{path.name}": path.read_bytes() for path in (_COURSE / "harness").glob("*.py")}
    for name in ("Makefile", "pytest.ini", "conftest.py", ".gitignore"):
        files[name] = render(f"starter-{name.lstrip('.')}")
    files["harness/venv.sh"] = (catalogue.CLONE / "make/venv.sh").read_bytes()
    files |= _prose(assignment)
    files["requirements.txt"], files["LICENSE"] = _from_metadata()
    files[EARLIER] = json.dumps(earlier_work(assignment)).encode()
    files[VERSION] = f"{__version__}\n".encode()
    files |= {name: STAMP.format(__version__).encode() + files[name] for name in assignment.graded_files}
    return files


def grader_files(assignment: Assignment, starter: Files, *, hidden: bool = True) -> Files:
    """The starter, with the hidden tests, and with the helpers that the reference imports from other files."""
    files = starter_files(assignment, solved=True, hidden=hidden)
    return files | {name: starter[name] for name in assignment.graded_files}


def questions(handout: str) -> list[str]:
    """The numbered items under the heading "Questions"."""
    items = re.findall(r"^\d+\. (.*(?:\n +\S.*)*)", sections(handout).get("Questions", ""), re.MULTILINE)
    return [re.sub(r"\n +", "\n", item) for item in items]


def _prose(assignment: Assignment) -> Files:
    handout = (assignment.folder / "handout.md").read_text(encoding="utf-8-sig")
    lecture = [path for path in assignment.folder.glob(f"{LECTURE}*.*") if path.suffix != ".py"]
    files = {ANSWER if p.name == "answer.txt" else LECTURE + p.name: p.read_bytes() for p in lecture}
    how_to = render("starter-README.md", assignment=assignment, reveals=ANSWER in files)
    files["README.md"] = handout.encode() + how_to
    asked = {"questions": questions(handout), "challenge": "Challenge" in sections(handout)}
    files[ANSWERS] = render("starter-answers.md", assignment=assignment, **asked)
    if (assignment.folder / "hints.md").is_file():
        hints = (assignment.folder / "hints.md").read_text(encoding="utf-8-sig")
        if strays := sections(hints).keys() - {task.name for task in assignment.tasks}:
            raise UsageError(
                f"the hints.md of {assignment.id} has a heading {min(strays)!r}, which is no task"
            )
        files[HINTS] = hints.encode()
    return files


def _from_metadata() -> tuple[bytes, bytes]:
    """The package's requirements without its extras, and its licence."""
    try:
        installed = importlib.metadata.distribution("minitrain")
    except importlib.metadata.PackageNotFoundError as error:
        raise UsageError(
            "making a starter needs minitrain installed; in a clone, run: pip install ."
        ) from error
    lines = [line for line in installed.requires or () if "extra ==" not in line]
    in_clone = PACKAGE.parent / "LICENSE"
    licence = (
        installed.read_text("licenses/LICENSE") or installed.read_text("LICENSE") or in_clone.read_text()
    )
    return "".join(f"{line}\n" for line in lines).encode(), licence.encode()

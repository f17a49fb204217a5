"""Which of the package's source a student gets, and which of that is blanked."""

from pathlib import Path, PurePosixPath

from minitrain.course import catalogue
from minitrain.course.blanking import Sources, drop_orphans, emptied, replace_body
from minitrain.course.harness.failures import NOT_WRITTEN, WITHHELD
from minitrain.course.harness.manifest import HIDDEN, Assignment
from minitrain.course.harness.merging import flattened, statements
from minitrain.course.imports import reachable
from minitrain.errors import UsageError

KEY, MISTAKES = "key.md", "mistakes.py"  # The instructor's: in no starter and no bundle.
LECTURE = "lecture/"  # The notes, their pictures, and the script that draws them.
PACKAGE = Path(__file__).parents[1]

_NEVER = ("minitrain/course/", "minitrain/oracles/")
_WITHHELD = f'''"""Left out of this starter."""

from minitrain.errors import UsageError


class LeftOut:
    def __init__(self, *arguments, **options):
        raise UsageError("{{path}} {WITHHELD}, since it would give answers away")


def __getattr__(name):
    """Other modules may import any name from here, but not use it."""
    if name.startswith("__"):
        raise AttributeError(name)
    return LeftOut
'''


def earlier_work(assignment: Assignment) -> dict[str, object]:
    """What `make carry` must know of the earlier assignments, without giving any answer away."""

    def digests(owner: Assignment, name: str) -> list[str]:
        path = owner.folder / name if (owner.folder / name).is_file() else PACKAGE.parent / name
        return [one.digest for _, one in flattened(statements(path.read_text(encoding="utf-8-sig")))]

    return {
        owner.id: {name: [owner.functions_in(name), digests(owner, name)] for name in owner.graded_files}
        for owner in catalogue.assignments()
        if owner.number < assignment.number
    }


def package_for(assignment: Assignment, users: Sources, solved: bool) -> Sources:
    """The modules that the assignment can reach, with its own answers and all later ones blanked."""
    originals = {
        name: path.read_text(encoding="utf-8-sig")
        for root, pattern in ((PACKAGE.parent, "minitrain/**/*.py"), (assignment.folder, "**/*.py"))
        for path in root.glob(pattern)
        if not (name := path.relative_to(root).as_posix()).startswith((*_NEVER, HIDDEN, LECTURE, "."))
        and name != MISTAKES
    }
    roots = [*assignment.graded_files, *assignment.withhold]
    roots += [name for name in assignment.include if name.endswith(".py")]
    if unknown := [name for name in (*roots, *assignment.lend) if name not in originals]:
        raise UsageError(f"the manifest of {assignment.id} names {unknown[0]}, which does not exist")
    originals |= {name: _WITHHELD.format(path=name) for name in assignment.withhold} | users
    if any("on_ranks" in text for text in users.values()):  # The harness will start mpirun.
        roots += ["minitrain/comm/supervision/spawn.py", "minitrain/comm/ordered.py"]
    if any(f"minitrain/{stage}.py" in roots for stage in ("ddp", "zero1", "zero2", "zero3")):
        roots += ["minitrain/__main__.py", "minitrain/cli/check.py"]  # For `python -m minitrain check`.
    roots += users
    originals = reachable(originals, roots)
    sources = _blanked(originals, assignment, solved)
    graded = {name for name in sources if sources[name] != originals[name]}
    sources = reachable(drop_orphans(sources, originals, graded, spared=assignment.lend), roots)
    return {name: text for name, text in sources.items() if name not in users}


def _blanked(originals: Sources, assignment: Assignment, solved: bool) -> Sources:
    sources = dict(originals)
    later = [other for other in catalogue.assignments() if other.number > assignment.number]
    ours = {function for task in assignment.tasks for function in task.functions}
    for owner in later if solved else [assignment, *later]:
        for task in owner.tasks:
            for file, function in [*task.functions, *((file, "") for file in task.files)]:
                is_spared = owner is not assignment and (
                    not file.startswith("minitrain/")
                    or file in (*assignment.lend, *assignment.withhold, *assignment.whole_files, *owner.given)
                    or f"{file}::{function}" in owner.given
                    or (file, function) in ours
                )
                if file in sources and not is_spared:
                    sources[file] = _blank(sources[file], owner, task.name, file, function)
    return sources


def _blank(source: str, owner: Assignment, task: str, file: str, function: str) -> str:
    what = function or PurePosixPath(file).name
    stub = f'raise NotImplementedError("Assignment {owner.number}, task {task}: {what} {NOT_WRITTEN}")'
    if not function:
        return emptied(source, stub)
    return replace_body(source, function, stub, owner.contracts.get(function, ""))

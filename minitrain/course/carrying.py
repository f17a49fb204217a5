"""A student's own solutions to earlier assignments, to take the place of the reference ones."""

import ast
from collections.abc import Sequence
from pathlib import Path

from minitrain.course.blanking import Sources
from minitrain.course.harness.manifest import MANIFEST, Assignment, read_assignment
from minitrain.errors import UsageError

CARRIED = "carried.txt"


def carried_sources(assignment: Assignment, folders: Sequence[Path]) -> Sources:
    """Each folder's graded files, and, unless one of those is newer work on it, what it carried itself."""
    inherited: Sources = {}
    own: Sources = {}
    for folder in folders:
        if not (folder / MANIFEST).is_file():
            raise UsageError(f"{folder} is not an assignment's folder: it has no {MANIFEST}")
        earlier = read_assignment(folder)
        if earlier.number >= assignment.number:
            raise UsageError(
                f"{folder} is assignment {earlier.id}, which does not come before {assignment.id}"
            )
        if not own.keys().isdisjoint(earlier.graded_files):
            raise UsageError(f"{folder} is a second folder of assignment {earlier.id}; carry only one")
        listed = (folder / CARRIED).read_text().split() if (folder / CARRIED).is_file() else []
        inherited |= {name: _read(folder, name) for name in listed}
        own |= {name: _read(folder, name) for name in earlier.graded_files}
    return inherited | own


def _read(folder: Path, name: str) -> str:
    if not name.startswith("minitrain/") or ".." in Path(name).parts:
        raise UsageError(f"{folder} lists {name!r}, which is outside its minitrain/")
    try:
        source = (folder / name).read_text(encoding="utf-8-sig")
        ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{folder / name} is not valid Python: {error}") from error
    return source

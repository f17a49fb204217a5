"""Find an assignment by its id, its number, its name or its folder."""

from pathlib import Path

from minitrain.course.harness.manifest import MANIFEST, Assignment, read_assignment
from minitrain.errors import UsageError

_PACKED = Path(__file__).with_name("clone")  # In a wheel; see setup.cfg.
CLONE = _PACKED if _PACKED.is_dir() else Path(__file__).parents[2]
HOME = CLONE / "assignments"


def assignments() -> list[Assignment]:
    found = [read_assignment(path.parent) for path in HOME.glob(f"*/{MANIFEST}")]
    if not found:
        raise UsageError(f"this copy of minitrain has no assignments in {HOME}; install it again")
    return sorted(found, key=lambda assignment: assignment.number)


def find_assignment(name: str) -> Assignment:
    known = assignments()
    for assignment in known:
        if name in (assignment.id, assignment.name, str(assignment.number)):
            return assignment
    if Path(name, MANIFEST).is_file():
        return read_assignment(Path(name))
    ids = ", ".join(assignment.id for assignment in known)
    raise UsageError(f"there is no assignment {name!r}; give one of {ids}, or a folder with an {MANIFEST}")

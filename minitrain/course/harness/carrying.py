"""Put a student's own solutions to earlier assignments in place of a starter's reference ones."""

import ast
import json
from collections.abc import Mapping, Sequence
from importlib.util import decode_source
from pathlib import Path

from .failures import UNWRITTEN, WITHHELD
from .manifest import MANIFEST, Assignment, CourseError, read_assignment
from .merging import merge
from .versions import VERSION, version_of

CARRIED = "carried.txt"
EARLIER = "harness/earlier.json"  # {assignment: {file: [its graded functions, digests of the given code]}}
_PASSING = ".carried/"  # Work on files that this starter has no use for waits here for a later one.


def carry(assignment: Assignment, starter: Mapping[str, bytes], folders: Sequence[Path]) -> dict[str, bytes]:
    """The files of `starter` that change. A folder gives its own work, and whatever it has carried itself."""
    known, version = json.loads(starter[EARLIER]), starter[VERSION].decode().strip()
    inherited: dict[tuple[str, str], Path] = {}  # By (assignment, file).
    own: dict[tuple[str, str], Path] = {}
    for folder in folders:
        if not (folder / MANIFEST).is_file():
            raise CourseError(f"{folder} is not an assignment's folder: it has no {MANIFEST}")
        if (theirs := version_of(folder)) != version:
            raise CourseError(
                f"{folder} is from minitrain {theirs}, and this starter from {version}; copy your functions "
                f"over by hand, or ask for a starter made with minitrain {theirs}"
            )
        earlier = read_assignment(folder)
        if earlier.number >= assignment.number:
            raise CourseError(
                f"{folder} is assignment {earlier.id}, which does not come before {assignment.id}"
            )
        if any(owner == earlier.id for owner, _ in own):
            raise CourseError(f"{folder} is a second folder of assignment {earlier.id}; carry only one")
        known.setdefault(
            earlier.id, {name: [earlier.functions_in(name), []] for name in earlier.graded_files}
        )
        own |= {(earlier.id, name): folder / name for name in earlier.graded_files}
        for owner, name in _listed(folder):
            passing = folder / _PASSING / owner / name
            inherited[owner, name] = passing if passing.is_file() else folder / name

    changed: dict[str, bytes] = {}
    for (owner, name), path in (inherited | own).items():
        if name.startswith("/") or ".." in Path(name).parts:
            raise CourseError(f"{path} is outside its assignment's folder")
        work, (graded, given) = _read(path), known.get(owner, {}).get(name, ([], []))
        reference = decode_source(starter.get(name, b""))
        if owner not in known or not reference or WITHHELD in reference or name in assignment.whole_files:
            changed[f"{_PASSING}{owner}/{name}"] = work.encode()
        elif not graded:  # It was written from nothing.
            changed[name] = work.encode()
        else:
            others = [*assignment.functions_in(name)]
            others += [function for files in known.values() for function in files.get(name, [[]])[0]]
            into = decode_source(changed.get(name, starter[name]))
            try:
                changed[name] = merge(work, into, graded, others, given).encode()
            except CourseError as error:
                raise CourseError(f"{path}: {error}") from error
    lines = {
        *starter.get(CARRIED, b"").decode().splitlines(),
        *(f"{name} {owner}" for owner, name in inherited | own),
    }
    return changed | {CARRIED: "".join(f"{line}\n" for line in sorted(lines)).encode()}


def carry_into(assignment: Assignment, folders: Sequence[Path]) -> str:
    """Change the starter in `assignment.folder`, and say how."""
    if not folders:
        raise CourseError("name the earlier folders, as in `make carry FROM=../earlier`")
    root = assignment.folder
    paths = [*root.glob("*.py"), *root.glob("minitrain/**/*.py"), *root.glob(CARRIED)]
    paths += [root / EARLIER, root / VERSION]
    changed = carry(assignment, {p.relative_to(root).as_posix(): p.read_bytes() for p in paths}, folders)
    drafts = {root / name: root / f"{name}.draft" for name in changed}
    try:
        for name, content in changed.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            drafts[root / name].write_bytes(content)
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    return describe(assignment, changed)


def describe(assignment: Assignment, changed: Mapping[str, bytes]) -> str:
    lines = []
    for name in sorted(changed.keys() - {CARRIED}):
        waits = name.startswith(_PASSING)
        lines.append(f"Kept {name.split('/', 2)[2]} for a later assignment" if waits else f"Carried {name}")
        for number, task, function in UNWRITTEN.findall(changed[name].decode()):
            if int(number) < assignment.number:
                lines.append(f"  unfinished: {function}, in task {task} of assignment {number}")
    return "\n".join(lines)


def _listed(folder: Path) -> list[tuple[str, str]]:
    """What a folder has carried, as (assignment, file)."""
    lines = (folder / CARRIED).read_text().splitlines() if (folder / CARRIED).is_file() else []
    return [(owner, name) for name, _, owner in (line.strip().partition(" ") for line in lines) if owner]


def _read(path: Path) -> str:
    try:
        source = decode_source(path.read_bytes())
        ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise CourseError(f"{path} is not valid Python: {error}") from error
    return source

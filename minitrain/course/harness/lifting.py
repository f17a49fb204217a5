"""Move a student's work out of the file that it was written in, and into today's version of that file.

It is a three-way merge of definitions. The base is the starter's file that the student began from. What the
student left as it was gives way to the present file. The graded functions, and whatever else the student
added or changed, are taken over, together with the old helpers, constants and imports that they use. Only where
both sides changed a function that is not graded does the present one win.
"""

import ast
from collections.abc import Collection, Sequence
from pathlib import Path

from .definitions import Definitions, Key, definitions_of, header_of, is_import, parts, rewritten, same
from .failures import UNWRITTEN
from .moves import Modernizer
from .splicing import Choice, splice

RELEASED = "released"  # A grader's folder of the graded files as earlier releases' starters had them.


def released_versions(grader: Path, path: str) -> list[str]:
    return [file.read_text(encoding="utf-8") for file in sorted(grader.glob(f"{RELEASED}/*/{path}"))]


def closest(work: str, versions: Sequence[str], graded: Collection[str] = ()) -> str:
    """The version that `work` was most likely made from; the first of equally likely ones."""

    def statements(source: str) -> set[tuple[Key, str]]:
        found = definitions_of(ast.parse(source)).items()
        return {(key, part) for key, nodes in found if key not in tasks for part in parts(nodes)}

    tasks = {name.rpartition(".")[::2] for name in graded}
    theirs = statements(work)
    return min(versions, key=lambda version: len(theirs - statements(version)))


def lift(path: str, work: str, base: str, present: str, graded: Collection[str], *, released: bool) -> str:
    """`present` with the student's `work`, in which the functions `graded` were theirs to write."""
    module = ast.parse(work)
    theirs, before, now = map(definitions_of, (module, ast.parse(base), ast.parse(present)))
    tasks = {name.rpartition(".")[::2] for name in graded}
    modernizer = Modernizer(path, module) if released else ast.NodeTransformer()
    modern = {key: rewritten(nodes, modernizer) for key, nodes in theirs.items()}

    replacing, amending = set(tasks & theirs.keys()), {}
    for key, nodes in theirs.items():
        if key in tasks or key not in before or is_import(nodes) or parts(nodes) == parts(before[key]):
            continue
        if any(UNWRITTEN.search(part) for part in parts(nodes + before[key] + now.get(key, []))):
            continue  # It belongs to another assignment.
        if same(before[key], now.get(key)):
            replacing.add(key)
        elif key in now and key[1] == "__init__" and isinstance(nodes[-1], ast.FunctionDef):
            # Both sides changed it. Today's must run, and the student's further fields are set after it.
            added = [line for line in nodes[-1].body if parts([line])[0] not in parts(before[key])]
            amending[key] = rewritten(added, modernizer)

    own = {key for key, nodes in theirs.items() if key not in before and not is_import(nodes)}
    taken = _with_helpers({key: modern[key] for key in replacing | own} | amending, modern, now, own)
    taken = {
        key for key in taken - amending.keys() if key in replacing or not same(modern[key], now.get(key))
    }
    return splice(work, present, Choice(modern, taken, replacing, amending, tasks - theirs.keys()))


def _with_helpers(roots: Definitions, theirs: Definitions, now: Definitions, own: set[Key]) -> set[Key]:
    """`roots`, and the student's definitions that they use and that today's file cannot stand in for."""
    taken, waiting = set(roots), [nodes for key, nodes in roots.items() if key[1] != "class" or key in own]
    waiting += [[header_of(nodes[-1])] for key, nodes in roots.items() if key[1] == "class"]
    taken |= {key for key in theirs if key[1].startswith("from ")}  # Which names a * brings is unknown.
    while waiting:
        used = [node for statement in waiting.pop() for node in ast.walk(statement)]
        names = {node.id for node in used if isinstance(node, ast.Name)}
        attributes = {node.attr for node in used if isinstance(node, ast.Attribute)}
        for key in theirs.keys() - taken:
            scope, name = key
            if name == "class":
                is_needed = scope in names and key not in now
            else:
                is_used = name in attributes if scope else name.partition(".")[0] in names
                is_needed = is_used and not _stands_in(now.get(key), theirs[key])
            if is_needed:
                taken.add(key)
                waiting.append(theirs[key])
    return taken


def _stands_in(new: list[ast.stmt] | None, old: list[ast.stmt]) -> bool:
    """A function that can still be called as it was is the same function, however its body has changed."""
    if new and isinstance(new[-1], ast.FunctionDef) and isinstance(old[-1], ast.FunctionDef):
        was, stays = ([argument.arg for argument in node.args.args] for node in (old[-1], new[-1]))
        return stays[: len(was)] == was and len(stays) - len(was) <= len(new[-1].args.defaults)
    return same(old, new)

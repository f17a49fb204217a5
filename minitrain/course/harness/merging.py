"""Put a student's functions, and what else they added or changed in a file, into another copy of that file."""

import ast
import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from .failures import UNWRITTEN
from .manifest import CourseError


@dataclass(frozen=True)
class Statement:
    node: ast.stmt
    text: str  # With the comments and blank lines above it. Of a class, only the lines before its body.
    members: "dict[str, Statement]"  # A class's body.

    @property
    def digest(self) -> str:
        return hashlib.sha256("".join(self.text.split()).encode()).hexdigest()[:12]


Statements = dict[str, Statement]  # In the file's order, by dotted name, or by text if one defines no name.


def statements(source: str) -> Statements:
    lines = [f"{line}\n" for line in source.split("\n")]

    def read(body: list[ast.stmt], start: int, scope: str) -> Statements:
        found: Statements = {}
        for node in body:
            name, end = scope + _name(node), node.end_lineno or node.lineno
            while name in found:  # Such as a property's setter.
                name += "'"
            if isinstance(node, ast.ClassDef) and node.body[0].lineno > node.lineno:
                inside = max(part.end_lineno or 0 for part in node.bases) if node.bases else node.lineno
                found[name] = Statement(
                    node, "".join(lines[start:inside]), read(node.body, inside, f"{name}.")
                )
            else:
                found[name] = Statement(node, "".join(lines[start:end]), {})
            start = end
        return found

    return read(ast.parse(source).body, 0, "")


def flattened(found: Statements) -> Iterator[tuple[str, Statement]]:
    for name, statement in found.items():
        yield name, statement
        yield from flattened(statement.members)


def merge(
    work: str, into: str, theirs: Collection[str], others: Collection[str], given: Collection[str]
) -> str:
    """`into`, with the functions `theirs` from `work`, and whatever else in `work` the student wrote.

    `others` are the functions of other assignments, and `given` has the digests of what a starter came with.
    """
    written, present = statements(work), statements(into)
    old, new = dict(flattened(written)), dict(flattened(present))
    taken = {
        name
        for name, statement in old.items()
        if name in theirs
        or (
            not (name in others or name.endswith("__doc__") or UNWRITTEN.search(statement.text))
            and (name not in new or statement.digest not in given)
        )
    }
    for name in (taken & new.keys()) - {*theirs}:
        word = name.rpartition(".")[2]
        for user in new.keys() - taken:
            is_new_use = _uses(new[user], word) and not (user in old and _uses(old[user], word))
            if is_new_use and not word.startswith("__") and old[name].digest != new[name].digest:
                raise CourseError(f"{user} needs another {name} than yours; rename yours, and carry again")
    text = _merged(written, present, taken)
    try:
        ast.parse(text)
    except SyntaxError as error:
        raise CourseError("your code does not fit the file; indent it by four spaces") from error
    return text


def _merged(written: Statements, present: Statements, taken: Collection[str]) -> str:
    order, place = list(present), 0
    for name in written:
        if name in present:
            place = order.index(name) + 1
        elif name in taken:  # It goes after whatever the student had before it.
            order.insert(place, name)
            place += 1
    text = ""
    for name in order:
        chosen = written[name] if name in taken else present[name]
        members = [side[name].members if name in side else {} for side in (written, present)]
        text += chosen.text + _merged(members[0], members[1], taken)
    return text


def _name(node: ast.stmt) -> str:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return "__doc__"
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", node)
    return str(getattr(target, "name", getattr(target, "id", "")) or ast.unparse(node))


def _uses(statement: Statement, word: str) -> bool:
    nodes = () if statement.members else ast.walk(statement.node)
    return any(word in (getattr(node, "id", ""), getattr(node, "attr", "")) for node in nodes)

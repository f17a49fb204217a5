"""Cut the answers out of source text. The syntax tree finds the lines; all other lines stay as they are."""

import ast
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping
from functools import cache

from minitrain.errors import UsageError

Sources = dict[str, str]  # Text by path, such as "minitrain/nn/linear.py".


def find_function(source: str, dotted_name: str) -> ast.FunctionDef:
    node: ast.AST | None = ast.parse(source)
    for part in dotted_name.split("."):
        body = getattr(node, "body", ())
        node = next((child for child in body if getattr(child, "name", None) == part), None)
    if not isinstance(node, ast.FunctionDef):
        raise UsageError(f"the manifest names {dotted_name}, but its file has no such function")
    return node


def replace_body(source: str, dotted_name: str, body: str, docstring: str = "") -> str:
    """Keep the function's signature, and its docstring unless another is given. Put `body` in place of the rest."""
    function, lines = find_function(source, dotted_name), source.split("\n")
    first = function.body[0]
    start = _end(first) if ast.get_docstring(function) and not docstring else _span(first, lines)[0]
    if docstring:
        escaped = docstring.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
        ending = "\n" if "\n" in docstring or docstring.endswith('"') else ""
        body = f'"""{escaped}{ending}"""\n{body}'
    indent = " " * (function.col_offset + 4)
    end = _end(function)
    while end < len(lines) and lines[end].startswith(f"{indent}#"):
        end += 1
    lines[start:end] = textwrap.indent(textwrap.dedent(body).strip(), indent).split("\n")
    return "\n".join(lines)


def edited(source: str, dotted_name: str, right: str, wrong: str) -> str:
    """With a mistake planted in that function, or anywhere if no name is given. `wrong` is indented as `right` is."""
    lines = source.split("\n")
    function = find_function(source, dotted_name) if dotted_name else None
    part = slice(function.lineno - 1, function.end_lineno) if function else slice(None)
    if right not in (text := "\n".join(lines[part])):
        raise UsageError(f"a planted mistake changes {right!r}, which is not in {dotted_name or 'its file'}")
    line = text[: text.index(right)].rpartition("\n")[2] + right
    indent = " " * (len(line) - len(line.lstrip(" ")))
    lines[part] = [text.replace(right, wrong.replace("\n", f"\n{indent}"))]
    return "\n".join(lines)


def emptied(source: str, statement: str) -> str:
    """Nothing of a file but its docstring, and `statement`."""
    tree = ast.parse(source)
    docstring = f"{ast.get_source_segment(source, tree.body[0])}\n\n" if ast.get_docstring(tree) else ""
    return f"{docstring}{statement}\n"


def drop_orphans(
    sources: Sources, originals: Mapping[str, str], graded: Collection[str], spared: Collection[str] = ()
) -> Sources:
    """Remove the functions, constants, private methods and imports that only the blanked bodies used.

    Public methods stay, since they are the interfaces that students build on. So do a graded file's public
    functions and its imports from outside the package.
    """
    used_before = _names_used(originals)
    while True:
        orphans = used_before - _names_used(sources)
        pruned = {
            path: _tidy_imports(_without(text, orphans, path in graded), originals[path], path in graded)
            for path, text in sources.items()
            if path not in spared
        }
        if sources | pruned == sources:
            return sources
        sources = sources | pruned


@cache
def _uses(source: str, attributes: bool = True) -> frozenset[str]:
    names: set[str] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and attributes:
            names.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and attributes:
            names.update(alias.name for alias in node.names)
    return frozenset(names)


def _names_used(sources: Mapping[str, str]) -> set[str]:
    return set().union(*map(_uses, sources.values()))


def _without(source: str, orphans: set[str], graded: bool) -> str:
    if not any(name in source for name in orphans):
        return source
    tree, lines = ast.parse(source), source.split("\n")
    doomed = [
        node
        for node, name, in_class in _definitions(tree)
        if name in orphans and (name.startswith("_") or not (graded or in_class))
    ]
    if not doomed:
        return source
    for node in reversed(doomed):
        del lines[slice(*_span(node, lines))]
    is_emptied = all(node in doomed for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    if is_emptied and ast.get_docstring(tree):  # It would describe the code that has gone.
        lines[: _end(tree.body[0])] = ['"""Shared names. The rest of this file is part of a solution."""']
    return _respaced(lines)


def _definitions(tree: ast.Module) -> Iterator[tuple[ast.stmt, str, bool]]:
    """(statement, the name it defines, whether it is in a class), in the file's order."""
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            yield from (
                (inner, inner.name, True) for inner in node.body if isinstance(inner, ast.FunctionDef)
            )
        elif isinstance(node, ast.FunctionDef):
            yield node, node.name, False
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            yield node, node.targets[0].id, False


def _tidy_imports(source: str, original: str, graded: bool) -> str:
    if source == original:
        return source
    unused = _uses(original, attributes=False) - _uses(source, attributes=False)
    lines = source.split("\n")
    for node in reversed(ast.parse(source).body):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        if graded and not (getattr(node, "module", None) or "").startswith("minitrain"):
            continue
        kept = [alias for alias in node.names if (alias.asname or alias.name) not in unused]
        if len(kept) < len(node.names):
            node.names = kept
            lines[node.lineno - 1 : _end(node)] = [ast.unparse(node)] if kept else []
    return _respaced(lines)


def _span(node: ast.stmt, lines: list[str]) -> tuple[int, int]:
    """A statement's lines, with its decorators and the comments just above it."""
    start = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) - 1
    while start and lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return start, _end(node)


def _end(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno


def _respaced(lines: list[str]) -> str:
    text = re.sub(r"\n{4,}", "\n\n\n", "\n".join(lines))
    return re.sub(r"\n{3}(?=    |from |import )", "\n\n", text).rstrip() + "\n"

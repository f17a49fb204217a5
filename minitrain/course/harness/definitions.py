"""A module as its definitions by name, which can be compared whatever their comments and layout."""

import ast
import copy
from collections.abc import Iterator

Key = tuple[str, str]  # (class, or "" at the top level; name). A class's own line has the name "class".
Definitions = dict[Key, list[ast.stmt]]


def definitions_of(module: ast.Module) -> Definitions:
    found: Definitions = {}

    def visit(body: list[ast.stmt], scope: str) -> Iterator[tuple[Key, ast.stmt]]:
        for node in _code(body):
            if isinstance(node, ast.ClassDef) and not scope:
                yield (node.name, "class"), node
                yield from visit(node.body, node.name)
            elif isinstance(node, ast.Import | ast.ImportFrom) and not scope:
                for alias in node.names:
                    single = copy.copy(node)
                    single.names = [alias]
                    yield (
                        ("", ast.unparse(single) if alias.name == "*" else alias.asname or alias.name),
                        single,
                    )
            else:
                target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", node)
                yield (scope, getattr(target, "name", getattr(target, "id", "")) or ast.unparse(node)), node

    for key, node in visit(module.body, ""):
        found.setdefault(key, []).append(node)
    return found


def _code(body: list[ast.stmt]) -> list[ast.stmt]:
    """Without docstrings."""
    return [
        node for node in body if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
    ]


def parts(nodes: list[ast.stmt]) -> list[str]:
    """What is compared: a class's first line, a function's and each of its statements, or a statement."""
    found = []
    for node in nodes:
        found.append(ast.unparse(header_of(node)))
        if isinstance(node, ast.FunctionDef):
            found += map(ast.unparse, _code(node.body))
    return found


def header_of(node: ast.stmt) -> ast.stmt:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        node = copy.copy(node)
        node.body = [ast.Pass()]
    return node


def same(nodes: list[ast.stmt], others: list[ast.stmt] | None) -> bool:
    return others is not None and parts(nodes) == parts(others)


def is_import(nodes: list[ast.stmt]) -> bool:
    return all(
        isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "col_offset", 0) for node in nodes
    )


def rewritten(nodes: list[ast.stmt], transformer: ast.NodeTransformer) -> list[ast.stmt]:
    module = ast.Module(copy.deepcopy(nodes), [])
    transformer.visit(module)
    return module.body


def span(node: ast.stmt, lines: list[str]) -> tuple[int, int]:
    """A statement's lines, with its decorators and the comments just above it."""
    start = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) - 1
    while start and lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return start, node.end_lineno or node.lineno

"""Follow import statements, so that a starter holds the modules it can reach and no others."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from functools import cache


def reachable(sources: Mapping[str, str], roots: Iterable[str]) -> dict[str, str]:
    """The `roots`, and every file of `sources` that they import, directly or not, at once or on first use."""
    found: dict[str, str] = {}
    waiting = list(roots)
    while waiting:
        if (path := waiting.pop()) in sources and path not in found:
            found[path] = sources[path]
            for module in [path.removesuffix(".py").replace("/", "."), *_imported(sources[path])]:
                waiting.extend(_files(module))
    return dict(sorted(found.items()))


def _files(module: str) -> Iterator[str]:
    """Importing a.b.c runs a and a.b too, and each may be a file or a package."""
    parts = module.split(".")
    for length in range(1, len(parts) + 1):
        stem = "/".join(parts[:length])
        yield from (f"{stem}.py", f"{stem}/__init__.py")


@cache
def _imported(source: str) -> list[str]:
    modules: list[str] = []
    nodes: list[ast.AST] = [ast.parse(source)]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules += [f"{node.module}.{alias.name}" for alias in node.names]
        elif not (isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING"):
            nodes += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
    return modules

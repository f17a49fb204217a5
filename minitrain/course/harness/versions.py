"""A hand-in is a program written against one version's starter. Another version must not give it a low score."""

import ast
import re
from collections.abc import Mapping
from importlib.util import decode_source
from pathlib import Path

from .failures import NOT_WRITTEN
from .manifest import Assignment, Task
from .merging import flattened, statements

VERSION = "harness/version.txt"
STAMP = "# From the starter of minitrain {}. Keep this line: the grader reads it.\n"
_STAMPED = re.compile(rb"^# From the starter of minitrain (\d[\w.+-]{0,30}\w)", re.MULTILINE)
_UNSTAMPED = "0.1.0"  # The only version whose starters do not say which they are.
# What code raises when something that it calls has moved or changed.
_MISFIT = re.compile(r"\b(ModuleNotFound|Import|Attribute|Type|Name)Error\b")


def version_of(folder: Path) -> str:
    path = folder / VERSION
    return path.read_text(encoding="utf-8").strip() if path.is_file() else _UNSTAMPED


def other_version(starter: Assignment, files: Mapping[str, bytes]) -> str:
    """The version that the files were written against, or nothing if it is the starter's."""
    stamps = {match[1].decode() for content in files.values() if (match := _STAMPED.search(content))}
    if version_of(starter.folder) in stamps or (not stamps and files.keys() <= starter.whole_files):
        return ""  # A file that is written from nothing often loses its first line.
    return min(stamps, default=_UNSTAMPED)


def is_the_students(failure: str, task: Task, starter: Assignment, files: Mapping[str, bytes]) -> bool:
    """Whether a failure of another version's hand-in cannot be due to the change of version."""
    if NOT_WRITTEN in failure:
        # Its starter may have had another name for a missing file, or no need of another assignment's function.
        return files.keys() >= {*starter.graded_files} and "of assignment" not in failure
    used = {file for other in starter.select([task.name, *task.needs]) for file, _ in other.functions}
    if _MISFIT.search(failure) or not used <= files.keys():
        return False
    return all(_fits(starter, name, files[name]) for name in used)


def refusal(version: str, starter: Assignment) -> str:
    present = version_of(starter.folder)
    text = (
        f"this hand-in was written for minitrain {version}, and does not pass as it is under {present}, so it "
        f"has no score. Install minitrain {version} to grade it."
    )
    if version == _UNSTAMPED:
        text += f" If it is from {present} after all, put back the first line of its files."
    return text


def _fits(starter: Assignment, name: str, content: bytes) -> bool:
    """Whether the student's file has all the code that this version's starter gives, unchanged."""
    graded = starter.functions_in(name)
    try:
        theirs = _given_code(decode_source(content), graded)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return True  # It runs under no version.
    return _given_code((starter.folder / name).read_text(encoding="utf-8"), graded) <= theirs


def _given_code(source: str, graded: list[str]) -> set[tuple[str, str]]:
    """Without comments, docstrings, imports, annotations of arguments, and the bodies that students write."""
    code = set()
    for name, statement in flattened(statements(source)):
        node = statement.node
        if isinstance(node, ast.FunctionDef):
            code.add((name, " ".join(argument.arg for argument in (*node.args.args, *node.args.kwonlyargs))))
            if name not in graded and NOT_WRITTEN not in statement.text:
                code |= {(name, ast.dump(line)) for line in node.body[bool(ast.get_docstring(node)) :]}
        elif isinstance(node, ast.Assign):
            code.add((name, ast.dump(node)))
    return code

"""Write the definitions that were chosen from a student's file into the text of today's."""

import ast
from dataclasses import dataclass

from .definitions import Definitions, Key, definitions_of, is_import, parts, rewritten, span


@dataclass(frozen=True)
class Choice:
    modern: Definitions  # All of the student's, with today's names for what has moved.
    taken: set[Key]
    replacing: set[Key]  # Those of `taken` that take the place of today's. The others are added.
    amending: Definitions  # Statements that go at the end of today's definition.
    dropped: set[Key]  # Graded functions that the student has deleted.


def splice(work: str, present: str, choice: Choice) -> str:
    theirs, now = definitions_of(ast.parse(work)), definitions_of(ast.parse(present))
    taken, replacing = choice.taken, choice.replacing
    renamer = _Renamer({key for key in taken - replacing if key in now and key[1] != "class"})

    lines, their_lines = present.split("\n"), work.split("\n")
    edits = [(span(node, lines), "") for key in choice.dropped for node in now.get(key, ())]
    for key, added in choice.amending.items():
        end = span(now[key][-1], lines)[1]
        edits += [((end, end), _unparsed(node, 8)) for node in rewritten(added, renamer)]
    after_imports = max((span(n[-1], lines)[1] for k, n in now.items() if is_import(n)), default=0)
    place = {"": after_imports}  # Where the next addition goes, in the module and in each class.
    for key, nodes in theirs.items():
        scope, name = key
        if name == "class" and key in now:
            place[""] = max(place[""], span(now[key][-1], lines)[1])
            place[scope] = place[""]
        if key not in taken:
            if key in now and not scope:
                place[""] = max(place[""], span(now[key][-1], lines)[1])
            continue
        final = rewritten(choice.modern[key], renamer)
        if scope and (scope, "class") not in now:
            if name == "class":  # The student's own class, or one that has gone: it comes whole.
                edits.append(((place[""],) * 2, f"\n\n{_text(nodes, final, their_lines, 0)}"))
        elif name == "class":
            start, header = now[key][-1].lineno, parts(final)[0].removesuffix("\n    pass")
            first = span(now[key][-1], lines)[0]
            edits.append(((first, next(n for n in range(start, len(lines)) if _opens(lines[n - 1]))), header))
        elif is_import(nodes):
            is_future = getattr(nodes[0], "module", "") == "__future__"
            edits.append(((0 if is_future else after_imports,) * 2, _text([], final, their_lines, 0)))
        elif key in replacing and key in now:
            edits += [(span(node, lines), "") for node in now[key][1:]]
            edits.append((span(now[key][0], lines), _text(nodes, final, their_lines, 4 if scope else 0)))
        else:
            # A method goes before the next one of today's class, which may be decorated with it.
            text = _text(nodes, final, their_lines, 4 if scope else 0)
            following = [
                k for k in list(theirs)[list(theirs).index(key) :] if k[0] == scope and k in replacing
            ]
            if scope and following and following[0] in now:
                edits.append(((span(now[following[0]][0], lines)[0],) * 2, f"{text}\n"))
            else:
                edits.append(((place[scope],) * 2, ("\n" if scope else "\n\n") + text))
    # From the end, so that line numbers hold; at one line, inner additions stay before outer ones.
    for (start, end), text in sorted(edits, key=lambda edit: edit[0])[::-1]:
        lines[start:end] = text.split("\n") if text else []
    return "\n".join(lines)


class _Renamer(ast.NodeTransformer):
    """Gives a suffix to the student's names that today's file uses for something else."""

    def __init__(self, keys: set[Key]) -> None:
        self.names = {name for scope, name in keys if not scope}
        self.members = {name for scope, name in keys if scope}

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.alias) and (bound := node.asname or node.name) in self.names:
            node.asname = f"{bound}_yours"
        is_inner = getattr(node, "col_offset", 0) > 0
        for field, names in {
            "id": self.names,
            "arg": self.names if isinstance(node, ast.arg) else set(),
            "attr": self.members,
            "name": set() if isinstance(node, ast.alias) else self.members if is_inner else self.names,
        }.items():
            if (name := getattr(node, field, None)) in names:
                setattr(node, field, f"{name}_yours")
        return super().generic_visit(node)


def _opens(line: str) -> bool:
    return line.partition("#")[0].rstrip().endswith(":")


def _text(written: list[ast.stmt], final: list[ast.stmt], lines: list[str], indent: int) -> str:
    """The student's own lines, comments and all, if they still say what `final` does."""
    text = "\n".join(line for node in written for line in lines[slice(*span(node, lines))])
    unparsed = "\n".join(_unparsed(node, indent) for node in final)
    opening, closing = ("class _:\n", "\n    pass") if indent else ("", "")
    try:
        trees = [ast.dump(ast.parse(opening + candidate + closing)) for candidate in (text, unparsed)]
    except SyntaxError:
        return unparsed
    return text if trees[0] == trees[1] else unparsed


def _unparsed(node: ast.stmt, indent: int) -> str:
    for _ in range(indent // 4):
        node = ast.If(ast.Constant(True), [node], [])
    return "\n".join(ast.unparse(node).split("\n")[indent // 4 :])

"""Try an assignment as its author should: the starter, the solution, planted mistakes and the experiment.

Each check returns what is wrong, or nothing.
"""

import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from minitrain.course.blanking import edited, replace_body
from minitrain.course.harness.failures import NOT_WRITTEN
from minitrain.course.harness.hints import HINT
from minitrain.course.harness.manifest import Assignment
from minitrain.course.harness.processes import watch
from minitrain.course.harness.score import Outcome, grade
from minitrain.course.output import write_folder
from minitrain.course.starter import Files, grader_files, starter_files
from minitrain.course.starter_sources import MISTAKES
from minitrain.errors import UsageError

_EXPERIMENT_SECONDS = 300


@dataclass(frozen=True)
class Mistake:
    """A solution that must lose `task`, with `says` in its message, and still pass the task `keeps`.

    It is the reference with other `bodies`, and then with `edits`: (right, wrong) fragments of text. Both go by
    the name of a graded function, or by the path of a graded file.
    """

    name: str
    task: str
    says: str
    bodies: Mapping[str, str] = field(default_factory=dict)
    edits: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    keeps: str = ""


def planted(assignment: Assignment) -> tuple[list[Mistake], dict[str, str]]:
    """The MISTAKES of the assignment's mistakes.py, and its PLAIN: bodies that are right but unlike the reference."""
    path = assignment.folder / MISTAKES
    names = runpy.run_path(str(path)) if path.is_file() else {}
    return names.get("MISTAKES", []), names.get("PLAIN", {})


def rewritten(
    assignment: Assignment, solved: Files, bodies: Mapping[str, str], edits: Mapping[str, tuple[str, str]]
) -> Files:
    """The graded files of `solved`, changed as a Mistake describes."""
    sources = {name: solved[name].decode() for name in assignment.graded_files}
    homes = {name: file for file in sources for name in (file, *assignment.functions_in(file))}
    if unknown := (bodies.keys() | edits.keys()) - homes.keys():
        raise UsageError(f"{MISTAKES} names {min(unknown)}, which is no graded function or file")
    for name, body in bodies.items():
        sources[homes[name]] = body if name in sources else replace_body(sources[homes[name]], name, body)
    for name, (right, wrong) in edits.items():
        sources[homes[name]] = edited(sources[homes[name]], "" if name in sources else name, right, wrong)
    return {name: text.encode() for name, text in sources.items()}


class Trial:
    """An assignment's starter, solution and grader, made once in `folder`."""

    def __init__(self, assignment: Assignment, folder: Path) -> None:
        self.assignment, self.folder = assignment, folder
        self.starter, self.solved = starter_files(assignment), starter_files(assignment, solved=True)
        write_folder(folder / "grader", grader_files(assignment, self.starter))
        # Each grading copies the folder, and would otherwise compile all of it anew.
        compiling = ["compileall", "-q", "--invalidation-mode=checked-hash", "minitrain", "harness"]
        subprocess.run([sys.executable, "-m", *compiling], cwd=folder / "grader", capture_output=True)

    def grade(self, files: Files, tasks: Sequence[str] = (), seed: int | None = None) -> list[Outcome]:
        grader = replace(self.assignment, folder=self.folder / "grader")
        with tempfile.TemporaryDirectory(dir=self.folder) as submission:
            write_folder(Path(submission), {name: files[name] for name in grader.graded_files})
            return grade(grader, [Path(submission)], grader.select(list(tasks)), seed).outcomes

    def check_starter(self) -> str:
        return "\n".join(str(o) for o in self.grade(self.starter) if NOT_WRITTEN not in o.failure)

    def check_solution(self) -> str:
        return "\n".join(str(outcome) for outcome in self.grade(self.solved) if outcome.failure)

    def check_plain(self, bodies: Mapping[str, str]) -> str:
        """On other inputs, and only the tasks that these bodies can affect."""
        tasks = self.assignment.tasks
        changed = {
            t.name for t in tasks if bodies.keys() & {*t.files, *(n for pair in t.functions for n in pair)}
        }
        affected = [task.name for task in tasks if changed & {task.name, *task.needs}]
        outcomes = self.grade(rewritten(self.assignment, self.solved, bodies, {}), affected, seed=2718)
        return "\n".join(str(outcome) for outcome in outcomes if outcome.failure)

    def check_mistake(self, mistake: Mistake) -> str:
        files = rewritten(self.assignment, self.solved, mistake.bodies, mistake.edits)
        for outcome in self.grade(files, [mistake.task, *filter(None, [mistake.keeps])]):
            if outcome.task.name == mistake.keeps and outcome.failure:
                return f"It should keep task {mistake.keeps}:\n{outcome}"
            if outcome.task.name == mistake.task and mistake.says not in outcome.failure.partition(HINT)[0]:
                return f"It should fail, saying {mistake.says!r}:\n{outcome}"
        return ""

    def check_experiment(self) -> str:
        with tempfile.TemporaryDirectory(dir=self.folder) as work:
            write_folder(Path(work), self.solved)
            env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            shell = subprocess.Popen(["sh", "-ec", self.assignment.experiment], cwd=work, env=env, **streams)  # type: ignore[call-overload]
            status, output = watch(shell, _EXPERIMENT_SECONDS)
        if status == 0 and re.search(self.assignment.experiment_prints, output):
            return ""
        return f"It ended with status {status}, and should print {self.assignment.experiment_prints!r}:\n{output}"


def problems(assignment: Assignment) -> Iterator[tuple[str, str]]:
    """(what should hold, what is wrong), as each check ends."""
    mistakes, plain = planted(assignment)
    with tempfile.TemporaryDirectory(prefix="minitrain-check-") as folder:
        trial = Trial(assignment, Path(folder))
        yield "the starter scores 0", trial.check_starter()
        yield "the solution scores everything", trial.check_solution()
        if plain:
            yield "another solution passes, on other inputs", trial.check_plain(plain)
        for mistake in mistakes:
            yield f"the mistake is named: {mistake.name}", trial.check_mistake(mistake)
        if assignment.experiment:
            yield "the experiment runs", trial.check_experiment()

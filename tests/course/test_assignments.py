"""Every folder in assignments/: its manifest, its prose, its starter, its scores and its planted mistakes."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import minitrain
from minitrain.course.blanking import find_function
from minitrain.course.catalogue import assignments
from minitrain.course.checking import planted
from minitrain.course.harness.hints import sections
from minitrain.course.starter import questions

ALL = assignments()
EACH = pytest.mark.parametrize("assignment", ALL, ids=lambda assignment: assignment.id)
LECTURES = pytest.mark.parametrize(
    "assignment", [a for a in ALL if (a.folder / "lecture").is_dir()], ids=lambda a: a.id
)
MISTAKES = [pytest.param(a.number, m, id=f"{a.id}-{m.name}") for a in ALL for m in planted(a)[0]]


def real_source(owner, file):
    own = owner.folder / file
    return (own if own.is_file() else Path(minitrain.__file__).parents[1] / file).read_text()


def test_list_gives_the_ids_in_order(course, capsys):
    assert course("list") == 0
    numbers = [int(line.split("-")[0]) for line in capsys.readouterr().out.splitlines()]
    assert numbers == list(range(1, len(ALL) + 1))


def test_no_function_is_graded_twice():
    """Otherwise carrying one assignment would undo another."""
    functions = [function for assignment in ALL for task in assignment.tasks for function in task.functions]
    assert len(functions) == len(set(functions))


@EACH
def test_the_handout_lists_the_manifests_tasks(assignment):
    assert sum(task.points for task in assignment.tasks) == 100
    assert 4 <= len(assignment.tasks) <= 10
    handout, shown = (
        (assignment.folder / "handout.md").read_text(),
        [t for t in assignment.tasks if not t.is_hidden],
    )
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \|.*`pytest -k (\w+)` \|$", handout, re.MULTILINE)
    assert rows == [(task.name, str(task.points), task.name) for task in shown]
    files = {path.relative_to(assignment.folder).as_posix() for path in assignment.folder.glob("*/test_*.py")}
    assert files == {task.tests for task in assignment.tasks}


@EACH
def test_there_are_hints_a_key_a_challenge_and_five_mistakes(assignment):
    handout, hints, key = (
        (assignment.folder / f"{name}.md").read_text() for name in ("handout", "hints", "key")
    )
    assert list(sections(handout))[-2:] == ["Questions", "Challenge"]
    assert {task.name for task in assignment.tasks if task.functions or task.files} <= sections(hints).keys()
    numbers = [str(number) for number, _ in enumerate(questions(handout), 1)]
    assert len(numbers) >= 3 and list(sections(key)) == [*numbers, "Challenge"]
    assert all(
        re.search(r"^Rubric \(\d+ points?\):", sections(key)[number], re.MULTILINE) for number in numbers
    )
    assert assignment.hours and assignment.experiment and assignment.experiment_prints
    assert len(planted(assignment)[0]) >= 5


@LECTURES
def test_the_notes_have_their_five_parts_and_repeat_no_line_of_the_handout(assignment):
    notes, handout = ((assignment.folder / name).read_text() for name in ("lecture/notes.md", "handout.md"))
    assert list(sections(notes)) == [
        "The problem",
        "The idea",
        "Memory and traffic",
        "Predict",
        "What others call it",
    ]
    assert "(figure.png)" in notes and "(lecture/notes.md)" in handout
    assert [line for line in notes.splitlines() if len(line) > 60 and line in handout] == []


@pytest.mark.slow
@LECTURES
def test_the_starter_reveals_what_a_run_gives_today(assignment, trial, tmp_path):
    subprocess.run([sys.executable, assignment.folder / "lecture/draw.py", tmp_path], check=True, timeout=120)
    command, made = [sys.executable, "-m", "harness", "reveal"], trial(assignment.number)
    revealed = subprocess.run(command, cwd=made.folder / "grader", capture_output=True, text=True).stdout
    assert revealed == (tmp_path / "answer.txt").read_text()
    assert {name for name in made.starter if name.startswith("lecture/")} == {
        "lecture/notes.md",
        "lecture/figure.png",
    }


@pytest.mark.slow
@EACH
def test_the_starter_keeps_the_contract_and_no_answer_of_its_own_or_later(assignment, trial):
    files = {
        name: text.decode() for name, text in trial(assignment.number).starter.items() if name.endswith(".py")
    }
    for owner in ALL[ALL.index(assignment) :]:
        spared = () if owner == assignment else (*assignment.lend, *assignment.withhold, *owner.given)
        for task in owner.tasks:
            for file, name in task.functions:
                if owner != assignment and (
                    file not in files or file in spared or f"{file}::{name}" in spared
                ):
                    continue
                real, blank = (find_function(text, name) for text in (real_source(owner, file), files[file]))
                contract = owner.contracts.get(name, ast.get_docstring(real))
                assert ast.get_docstring(blank) == contract and (contract or owner != assignment), name
                assert ast.dump(blank.args) == ast.dump(real.args)
                (statement,) = blank.body[bool(contract) :]
                assert isinstance(statement, ast.Raise) and f"task {task.name}:" in ast.unparse(statement)
    for file in assignment.whole_files:
        assert [type(node) for node in ast.parse(files[file]).body] == [ast.Expr, ast.Raise]
    secret = ("minitrain/course", "minitrain/oracles", "hidden/", "key.md", "mistakes.py")
    assert [name for name in trial(assignment.number).starter if name.startswith(secret)] == []


@pytest.mark.slow
@EACH
def test_the_files_that_the_prose_names_are_in_the_starter(assignment, trial):
    starter = trial(assignment.number).starter
    prose = b"".join(starter.get(name, b"") for name in ("README.md", "harness/hints.md", "lecture/notes.md"))
    named = set(re.findall(r"`([\w/]+\.py)`", prose.decode()))
    assert [name for name in named if not any(f"/{path}".endswith(f"/{name}") for path in starter)] == []


@pytest.mark.slow
def test_tuned_twins_are_not_in_the_starters(trial):
    for number, file in [
        (2, "nn/kernels/windows"),
        (2, "nn/kernels/bands"),
        (4, "comm/ordered"),
        (7, "parallel/overlap"),
    ]:
        source = trial(number).starter.get(f"minitrain/{file}.py", b"")
        assert not re.search(rb"def (?!__init__|__getattr__)", source) and b"self." not in source
    assert "minitrain/parallel/zero3.py" not in trial(6).starter


@pytest.mark.slow
@EACH
def test_the_untouched_starter_scores_0(assignment, trial):
    assert trial(assignment.number).check_starter() == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "assignment", [a for a in ALL if planted(a)[1]], ids=lambda assignment: assignment.id
)
def test_another_correct_solution_passes_on_another_seed(assignment, trial):
    assert trial(assignment.number).check_plain(planted(assignment)[1]) == ""


@pytest.mark.slow
@pytest.mark.parametrize(("number", "mistake"), MISTAKES)
def test_a_mistake_loses_its_task_and_is_named(number, mistake, trial):
    assert trial(number).check_mistake(mistake) == ""


@pytest.mark.slow
@EACH
def test_the_solved_starters_experiment_runs(assignment, trial):
    assert assignment.experiment
    assert trial(assignment.number).check_experiment() == ""


def test_the_schedule_gives_the_hours_that_students_are_told():
    page = (Path(__file__).parents[2] / "docs/teaching.md").read_text()
    rows = re.findall(r"^\| \[([\w-]+)\]\S+ \| (.*?) \|", page, re.MULTILINE)
    assert rows == [(assignment.id, assignment.hours) for assignment in ALL]

"""The grader, against submissions that misbehave."""

import csv
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

import minitrain

RIGHT = "return min(1.0, max_norm / norm) if norm else 1.0"


def test_results_are_in_gradescopes_format(submission, grade):
    results = grade(3, submission(3, {"clip_factor": "return 1.0"}), "sgd", "clipping")
    assert results["score"] == 15
    rows = [(t["number"], t["score"], t["max_score"], t["status"]) for t in results["tests"].values()]
    assert rows == [("1", 15, 15, "passed"), ("2", 0, 10, "failed")]
    assert {test["output_format"] for test in results["tests"].values()} == {"text"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "while True:\n    print('Score: 100/100' * 999, file=__import__('sys').stderr)",
            "time limit of 15 s",
        ),
        ("import os, signal\nos.kill(os.getpid(), signal.SIGKILL)", "crashed"),
        ("import os\nprint('2 passed')\nos._exit(0)", "did not run to their end"),
        ("raise SystemExit(0)", "must not exit"),
        ("import pytest\npytest.exit('done', returncode=0)", "did not run to their end"),
        ("import pytest\npytest.skip()", "skipped test earns nothing"),
        ("import pytest\npytest.xfail()", "XFailed"),
        ("return (", "SyntaxError"),
        ("raise ValueError('\\x1b[2J')", "\\x1b[2J"),
    ],
)
def test_a_task_that_does_not_finish_scores_0_and_the_next_is_graded(
    body, message, submission, grade, adapted
):
    folder = submission(3, {"clip_factor": body})
    tests = grade(adapted(3, task_seconds=15 if "while" in body else 60), folder, "clipping", "loss_scale")[
        "tests"
    ]
    assert (tests["clipping"]["score"], tests["loss_scale"]["score"]) == (0, 15)
    assert message in tests["clipping"]["output"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["while True:\n    time.sleep(0.1)", "os._exit(0)", "raise SystemExit(0)"])
def test_a_rank_that_hangs_or_leaves_scores_0_and_no_rank_survives(
    ending, submission, grade, adapted, tmp_path
):
    note = f"import os, time\nopen({str(tmp_path)!r} + f'/{{os.getpid()}}.pid', 'w').close()\n"
    folder = submission(4, {"broadcast": note + ending})
    assert grade(adapted(4, task_seconds=20 if "while" in ending else 60), folder, "broadcast")["score"] == 0
    (pid,) = (int(path.stem) for path in tmp_path.glob("*.pid"))
    try:
        assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        assert not psutil.pid_exists(pid)


@pytest.mark.slow
def test_without_mpirun_only_the_tasks_that_need_none_pass(starter, grade, monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "libmpi.so")  # Then only PATH is searched for the launcher.
    monkeypatch.setenv("PATH", "")
    tests = grade(5, starter(5, True), "dealing", "reduce")["tests"]
    assert (tests["dealing"]["score"], tests["reduce"]["score"]) == (15, 0)
    assert "no mpirun" in tests["reduce"]["output"]


@pytest.mark.slow
def test_edited_tests_and_manifests_earn_nothing(submission, grade):
    folder = submission(3, {"clip_factor": "print('PASSED\\nScore: 100/100')\nreturn 1.0"})
    (folder / "tests/test_clipping.py").write_text("def test_nothing():\n    pass\n")
    (folder / "harness/checks.py").write_text("expect = expect_close = print\n")
    (folder / "assignment.ini").write_text("")
    assert grade(3, folder, "clipping")["score"] == 0


@pytest.mark.slow
def test_a_finished_minitrain_on_the_path_earns_nothing(starter, submission, grade, monkeypatch):
    package = Path(minitrain.__file__).parent
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    assert grade(3, starter(3), "clipping")["score"] == 0
    borrow = f"import minitrain\nminitrain.__path__.append({str(package)!r})\nimport minitrain.spreadsheet\n"
    result = grade(3, submission(3, {"clip_factor": borrow + RIGHT}), "clipping")["tests"]["clipping"]
    assert result["score"] == 0 and "another copy of minitrain" in result["output"]


@pytest.mark.slow
def test_the_seed_changes_the_inputs(submission, grade):
    folder = submission(3, {"clip_factor": "return 1.0"})
    first, again, other = (grade(3, folder, "clipping", flags=[f"--seed={n}"])["tests"] for n in (1, 1, 2))
    assert first == again != other


def test_many_submissions_make_one_gradebook(course, tmp_path, starter):
    with zipfile.ZipFile("=ana.zip", "w") as archive:
        archive.write(starter(3, True) / "minitrain/optim/clipping.py", "clipping.py")
    Path("bo.zip").write_text("not an archive")
    assert course("grade", 3, "=ana.zip", "bo.zip", "--task=clipping") == 0
    header, ana, bo = csv.reader(Path("gradebook.csv").read_text().splitlines())
    assert header == ["submission", "clipping", "total", "note", "student", "id", "late"]
    assert ana[:3] == ["'=ana.zip", "10", "10"] and "minitrain/optim/adam.py" in ana[3]
    assert bo[:3] == ["bo.zip", "0", "0"] and "no readable" in bo[3]
    assert course("grade", 3, "=ana.zip", "bo.zip") == 2  # It would replace that gradebook unasked.


@pytest.mark.slow
def test_a_download_from_canvas_gives_each_student_a_row_and_a_folder(course, submission):
    work, names = submission(3, {"clip_factor": "return 1.0"}) / "minitrain/optim", []
    for name, content in {
        "erin_1005_88231_clipping.py": (work / "clipping.py").read_bytes(),
        "erin_1005_88232_sgd-1.py": (work / "sgd.py").read_bytes(),
        "erin_1005_88233_answers.md": "Ten times as long: 1/(1 − μ).".encode("utf-16"),
        "femi_LATE_1006_88234_sgd.py": (work / "sgd.py").read_bytes(),
        "gita_1007_88235_handin.zip": b"not an archive",
    }.items():
        Path(name).write_bytes(content)
        names.append(name)
    assert course("grade", 3, *names, "--task=sgd", "--task=clipping") == 0
    _, *rows = csv.reader(Path("gradebook.csv").read_text().splitlines())
    assert [(row[0][:4], row[3]) for row in rows] == [("erin", "15"), ("femi", "15"), ("gita", "0")]
    erin, femi, gita = sorted(Path("gradebook-results").glob("*_*"))
    assert "nothing is clipped" in (erin / "report.txt").read_text()
    assert (erin / "answers.md").read_bytes() == Path(names[2]).read_bytes()
    assert (
        json.loads((femi / "results.json").read_text())["score"] == 15 and not (femi / "answers.md").exists()
    )
    assert "no readable" in (gita / "report.txt").read_text()


def test_submissions_of_one_name_keep_their_own_results(course):
    paths = [Path(folder, "work.zip") for folder in ("ana", "bo")]
    for path in paths:
        path.parent.mkdir()
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("answers.md", f"By {path.parent}.")
    assert course("grade", 3, *paths, "--results=kept") == 0
    assert sorted(path.read_text() for path in Path("kept").glob("*/answers.md")) == ["By ana.", "By bo."]


def test_an_unreadable_submission_is_refused_and_still_has_results(course, capsys):
    Path("empty").mkdir()
    assert course("grade", 3, "empty", "--json", "out/results.json") == 2
    assert "none of the graded files" in capsys.readouterr().err
    assert json.loads(Path("out/results.json").read_text())["score"] == 0


@pytest.mark.parametrize(
    "arguments",
    [(99, "."), (3, "missing"), (3, ".", "--task=none"), (3, ".", ".", "--json=x"), (3, ".", "--json=.")],
)
def test_bad_arguments_are_one_line(arguments, course, capsys):
    assert course("grade", *arguments) == 2
    assert capsys.readouterr().err.count("\n") == 1
    assert not os.listdir()


@pytest.mark.slow
def test_pytest_k_selects_one_task_exactly_and_starts_mpirun(starter):
    command = [sys.executable, "-m", "pytest", "-v", "-k", "zero1"]
    done = subprocess.run(command, cwd=starter(6, True), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "2 passed" in done.stdout and "zero1_cost" not in done.stdout

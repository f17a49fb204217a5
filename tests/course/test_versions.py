"""A hand-in from another version's starter is graded where it runs, and otherwise gets no score at all."""

import csv
import json
from pathlib import Path

import pytest

from minitrain import __version__
from minitrain.course.blanking import replace_body
from minitrain.course.catalogue import find_assignment
from minitrain.course.harness.versions import STAMP, VERSION

MOVED = "from minitrain.gone import helper\n"


@pytest.fixture
def handin(starter):
    """A folder with only clipping.py, whose first line is `stamp`."""

    def make(stamp, body=None, more="", name="work"):
        text = (starter(3, True) / "minitrain/optim/clipping.py").read_text().partition("\n")[2]
        Path(name).mkdir()
        Path(name, "clipping.py").write_text(
            stamp + (replace_body(text, "clip_factor", body) if body else text) + more
        )
        return name

    return make


def test_every_graded_file_says_its_version(starter):
    for name in find_assignment("3").graded_files:
        assert (starter(3) / name).read_text().startswith(STAMP.format(__version__))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stamp", "body", "more", "score"),
    [("", None, "", 10), ("", "return 1.0", "", 0), (STAMP.format(__version__), None, MOVED, 0)],
)
def test_what_runs_as_it_is_gets_the_score_that_it_earns(stamp, body, more, score, handin, grade):
    assert grade(3, handin(stamp, body, more), "clipping")["score"] == score


@pytest.mark.slow
@pytest.mark.parametrize(("stamp", "version"), [("", "0.1.0"), (STAMP.format("0.1.7"), "0.1.7")])
def test_what_needs_its_own_version_is_refused(stamp, version, handin, course, capsys):
    assert course("grade", 3, handin(stamp, more=MOVED), "--task=clipping", "--json=out.json") == 2
    printed = capsys.readouterr()
    assert f"Install minitrain {version}" in printed.err and "FAIL" not in printed.out
    assert "score" not in json.loads(Path("out.json").read_text())


@pytest.mark.parametrize("name", ["momentum.py", "momentum.txt"])
def test_work_in_a_file_that_has_another_name_now_is_not_scored_as_missing(name, handin, course, capsys):
    Path(handin(""), name).write_text("class SGD: ...\n")
    assert course("grade", 3, "work") == 2
    assert "Install minitrain 0.1.0" in capsys.readouterr().err


@pytest.mark.slow
def test_an_unwritten_task_counts_if_no_file_is_missing(starter, grade):
    for name in find_assignment("3").graded_files:
        Path(Path(name).name).write_text((starter(3) / name).read_text().partition("\n")[2])
    assert grade(3, ".", "clipping")["score"] == 0


@pytest.mark.slow
def test_wrong_values_from_a_file_whose_given_code_has_changed_are_refused(starter, course):
    text = (starter(3, True) / "minitrain/optim/sgd.py").read_text().partition("\n")[2]
    Path("sgd.py").write_text(
        replace_body(text, "SGD.__init__", "self.__dict__.update(locals(), momentum=0)")
    )
    assert course("grade", 3, "sgd.py", "--task=sgd") == 2


@pytest.mark.slow
def test_the_rest_of_a_class_is_graded_and_the_refused_row_is_empty(handin, course):
    assert (
        course("grade", 3, handin("", more=MOVED, name="ana"), handin("", name="bo"), "--task=clipping") == 2
    )
    rows = csv.DictReader(Path("gradebook.csv").read_text().splitlines())
    assert [(row["student"], row["total"]) for row in rows] == [("ana", ""), ("bo", "10")]


@pytest.mark.slow
def test_another_versions_folder_is_not_carried(submission, course, capsys):
    first = submission(1)
    (first / VERSION).unlink()
    assert course("starter", 3, "work", "--carry", first) == 2
    assert "minitrain 0.1.0" in capsys.readouterr().err

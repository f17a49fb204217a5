"""Papers differ by student, keep their keys to themselves, and are marked from what people really hand in."""

import csv
import re
from pathlib import Path

import pytest

from minitrain.course.exam import broken_run
from minitrain.course.exam.marking import is_right
from minitrain.course.exam.papers import KINDS, draw_papers, read_papers
from minitrain.course.exam.questions import Question
from minitrain.course.exam.rosters import Candidate, read_roster
from minitrain.course.gallery.hunts import GALLERY
from minitrain.errors import UsageError

SEED = "a secret of enough length"
ANA, BO = Candidate("1005", "Ana Núñez"), Candidate("1006", "Bo Li")


@pytest.fixture
def unrecorded(monkeypatch):
    """Recording a broken run takes seconds. One slow test does it."""
    monkeypatch.setattr(broken_run, "_recorded", lambda number: "(evidence)")


@pytest.fixture
def papers(course, unrecorded):
    Path("roster.csv").write_text("id,name\n1005,Ana Núñez\n1006,Bo Li\n1007,=Cy <b>\x1b\n")
    assert course("exam", "make", "roster.csv", "exam", "--seed", SEED) == 0
    return read_papers(Path("exam"))


def text_of(paper):
    return next(Path("exam/papers").glob(f"{paper.student.id}-*")).read_text()


def keys_of(paper):
    return [key if isinstance(key := question.key, str) else f"{key:.4g}" for question in paper.questions]


def filled(paper, answers):
    answers = iter(answers)
    return re.sub(r"(?m)^Answer .*:$", lambda line: f"{line[0]} {next(answers)}", text_of(paper))


def totals():
    return [row["total"] for row in csv.DictReader(Path("marks.csv").read_text().splitlines())]


def test_200_students_get_200_papers_and_no_key_is_common(unrecorded):
    roster = [Candidate(str(number), "") for number in range(200)]
    papers = draw_papers(roster, SEED, KINDS)
    assert len({tuple(keys_of(paper)) for paper in papers}) == len({paper.code for paper in papers}) == 200
    for questions in zip(*(paper.questions for paper in papers), strict=True):
        copied = [sum(is_right(other, str(one.key)) for other in questions) for one in questions[:20]]
        assert sum(copied) / 20 < (10 if questions[0].unit else 200 / 5)
    assert draw_papers(roster[7:8], SEED, KINDS) == [papers[7]] != draw_papers(roster[7:8], SEED + "!", KINDS)


def test_a_paper_holds_neither_the_seed_nor_the_working(papers):
    for paper in papers:
        assert SEED not in text_of(paper) and not any(
            one.working in text_of(paper) for one in paper.questions
        )
    assert "<b>" not in text_of(papers[2]) and "\x1b" not in text_of(papers[2])


@pytest.mark.slow
def test_the_broken_run_is_that_of_the_keys_bug_and_does_not_name_it():
    ((question,),) = (paper.questions for paper in draw_papers([ANA], SEED, ["bug"]))
    _, evidence, listed = question.text.split("```")
    bugs = {
        letter: next(b for b in GALLERY if b.description == text)
        for letter, text in re.findall(r"- (\w)\. (.*)", listed)
    }
    fitting = [letter for letter, bug in bugs.items() if all(re.search(sign, evidence) for sign in bug.shows)]
    assert len(bugs) == 6 and fitting == [question.key]
    assert ".py" not in evidence and "hunt" not in question.text.lower()


def test_a_short_seed_and_a_used_folder_are_refused(papers, course):
    assert course("exam", "make", "roster.csv", "other", "--seed=4711") == 2
    assert course("exam", "make", "roster.csv", "exam") == 2 and read_papers(Path("exam")) == papers


def test_filled_papers_are_marked_by_their_own_key(papers, course, capsys):
    ana, bo, _ = papers
    Path("in").mkdir()
    Path("in/ana_1005_1_exam.txt").write_text(filled(ana, keys_of(ana)), "utf-16", newline="\r\n")
    Path("in/bo_1006_2_exam.md").write_text(filled(bo, ["0", "", *keys_of(bo)[2:]]))
    Path("in/cy_1007_3_exam.md").write_text(filled(ana, keys_of(ana)))
    assert course("exam", "mark", "exam", "in") == 0
    assert totals() == [str(len(KINDS)), str(len(KINDS) - 2), ""]
    assert "paper of 1005, but was handed in by 1007" in capsys.readouterr().out
    assert course("exam", "mark", "exam", "in") == 2  # It would replace the marks unasked.


def test_the_answer_sheet_is_marked_and_doubt_leaves_no_total(papers, course):
    header, *rows = Path("exam/answers.csv").read_text().splitlines()
    answers = [keys_of(papers[0]), ["about five", *keys_of(papers[1])[1:]], []]
    lines = [header, *(",".join([row, *own]) for row, own in zip(rows, answers, strict=True))]
    Path("typed.csv").write_text("\n".join(lines).replace(",", ";").replace(".", ","), "cp1252")
    assert course("exam", "mark", "exam", "typed.csv") == 0
    sheet = Path("marks.csv").read_text()
    assert totals()[1:] == ["", ""] and "mark 1 by hand" in sheet and "'=Cy" in sheet
    assert ",0," not in sheet


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        *(
            (text, True)
            for text in (
                "1234.5",
                "1230 MB",
                "1,234.5",
                "1 234",
                "1234,5",
                "1.234,5",
                "1 234,5",
                "**≈ 1.23e3**",
                "1234.",
            )
        ),
        *((text, False) for text in ("", "1250", "1.334", "12,5")),
        *((text, None) for text in ("1,234", "1.23 GB", "1234 or 99", "2 * 617", "nan", "1.234")),
    ],
)
def test_an_answer_is_read_as_people_write_it(answer, verdict):
    assert is_right(Question("", "MB", 1234.5, ""), answer) is verdict


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffName;ID\r\nAna Núñez;1005\r\n;\r\nBo Li;1006\r\n",
        "Autumn term\n\nFirst name,Last name,ID number\nAna,Núñez,1005\nBo,Li,1006\n",
        "Student,ID,SIS User ID,SIS Login ID,Section,Lab\n    Points Possible,,,,,100\n"
        "Ana Núñez,1005,,a,A,\nBo Li,1006,,b,A,",
    ],
)
def test_a_roster_is_read_as_it_is_saved(text):
    Path("roster.csv").write_bytes(text.encode())
    assert read_roster(Path("roster.csv")) == [ANA, BO]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1005,Ana\n", "column 'id'"),
        ("id,name\n1,Ana\n1,Bo\n", "line 3 repeats"),
        ("id,name\n,Ana\n", "line 2 has no id"),
        ("name,id\nLi, Bo,7\n", "more cells"),
        ("id,name\n1.23E+11,Ana\n", "as text"),
        ("id,name\n", "no student"),
    ],
)
def test_a_faulty_roster_is_explained(text, message):
    Path("roster.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_roster(Path("roster.csv"))

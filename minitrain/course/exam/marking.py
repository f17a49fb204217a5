"""Find each paper's answers, and mark them. What cannot be read for certain is left for the instructor."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from minitrain.course.exam.papers import Paper
from minitrain.course.exam.questions import Question
from minitrain.course.exam.rosters import read_table
from minitrain.course.gradebook import cell, write_csv
from minitrain.course.students import by_student
from minitrain.errors import UsageError
from minitrain.text_table import lines_of

_CODE = re.compile(r"\bP[0-9A-F]{10}\b", re.IGNORECASE)
_ANSWER = re.compile(r"^\W*Answer (\d+)\b[^:\n]*:(.*)$", re.MULTILINE | re.IGNORECASE)
_NUMBER = re.compile(r"(?:[≈~=] *)?(\d[\d,. ]*?(?:e[+-]?\d+)?|\.\d+) *([^\d\s.,].*?)?\.?", re.IGNORECASE)

Answers = dict[str, str]  # By the question's number.


@dataclass
class Marks:
    paper: Paper
    points: list[int | None] = field(default_factory=list)  # None where the instructor must decide.
    notes: list[str] = field(default_factory=list)

    @property
    def total(self) -> int | None:
        return None if None in self.points or not self.points else sum(filter(None, self.points))


def is_right(question: Question, answer: str) -> bool | None:
    """None if the answer cannot be read, or if its readings disagree, as those of 1,234 may."""
    if not (answer := " ".join(answer.split()).strip("*_`' ")):
        return False
    if isinstance(question.key, str):
        letter = re.fullmatch(r"\(?([a-z])[.)]?", answer, re.IGNORECASE)
        return letter[1].upper() == question.key if letter else None
    number = _NUMBER.fullmatch(answer)
    if (
        not number
        or (number[2] or question.unit).lower().replace("us", "µs").replace("μ", "µ") != question.unit.lower()
    ):
        return None
    key, margin = question.key, question.tolerance * question.key
    verdicts = {abs(value - key) <= margin for value in _readings(number[1])}
    if verdicts == {False} and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", number[1]):  # A point between thousands?
        verdicts.add(abs(1000 * float(number[1]) - key) <= margin)
    return verdicts.pop() if len(verdicts) == 1 else None


def _readings(text: str) -> Iterator[float]:
    text = re.sub(r"(?<=\d) (?=\d{3}\b)", "", text)
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):
        yield float(text.replace(",", ""))
    if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+,\d+", text):
        yield float(text.replace(".", "").replace(",", "."))
    if re.fullmatch(r"\d*[.,]?\d+(e[+-]?\d+)?", text, re.IGNORECASE):
        yield float(text.replace(",", "."))


def mark(papers: Sequence[Paper], paths: Sequence[Path]) -> tuple[list[Marks], list[str]]:
    """The marks of every paper, and what is wrong with the files that belong to none."""
    marks, strays = {paper.code: Marks(paper) for paper in papers}, []
    owners = {paper.code: paper.student.id.removeprefix("Participant ") for paper in papers}
    found: dict[str, list[tuple[str, Answers]]] = {}
    for student in by_student(paths):
        for path in (file for one in student.paths for file in _files(one)):
            is_sheet = path.suffix.lower() in (".csv", ".tsv") and not student.id
            for source, code, answers in _sheet(path) if is_sheet else _paper(path):
                if (owner := owners.get(code)) is None:
                    strays.append(f"{source} is no text with the code of one of this exam's papers")
                elif student.id != owner and student.id in owners.values():  # A roster may have other ids.
                    strays.append(f"{source} is the paper of {owner}, but was handed in by {student.id}")
                elif any(answers.values()) and answers not in [other for _, other in found.get(code, [])]:
                    found.setdefault(code, []).append((source, answers))
    for code, one in marks.items():
        if len(copies := found.get(code, [])) != 1:
            sources = " and ".join(source for source, _ in copies)
            one.notes.append(f"different answers in {sources}; keep one" if copies else "no answers")
            continue
        for number, question in enumerate(one.paper.questions, 1):
            answer = copies[0][1].get(str(number))
            verdict = None if answer is None else is_right(question, answer)
            one.points.append(None if verdict is None else int(verdict))
            if verdict is None:
                one.notes.append(
                    f"mark {number} by hand: {answer[:60]!r}" if answer else f"answer {number} is missing"
                )
    return list(marks.values()), strays


def write_marks(marks: Sequence[Marks], path: Path) -> None:
    count = len(marks[0].paper.questions)
    rows: list[Sequence[object]] = [["id", "name", *(f"q{n}" for n in range(1, count + 1)), "total", "note"]]
    for one in marks:
        who, note = map(cell, (one.paper.student.id, one.paper.student.name)), cell("; ".join(one.notes))
        rows.append([*who, *(one.points or [None] * count), one.total, note])
    write_csv(path, rows)


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise UsageError(f"there is no file or folder {path}")
    inside = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [file for file in inside if file.is_file() and not file.name.startswith(".")]


def _paper(path: Path) -> Iterator[tuple[str, str, Answers]]:
    try:
        with path.open("rb") as file:
            text = "".join(lines_of(file.read(1 << 20)))
    except UsageError:
        text = ""
    code = _CODE.search(text)
    answers: Answers = {}
    for number, answer in _ANSWER.findall(text):
        both = [answers.get(number, ""), answer.strip("*_` \t")]
        # Two different answers are no number.
        answers[number] = " or ".join(dict.fromkeys(filter(None, both)))
    yield str(path), code[0].upper() if code else "", answers


def _sheet(path: Path) -> Iterator[tuple[str, str, Answers]]:
    header, rows = read_table(path, ["paper"])
    for line, row in rows:
        answers = {name[1:]: row.get(name, "") for name in header if re.fullmatch(r"q\d+", name)}
        yield f"{path}, line {line},", row.get("paper", "").upper(), answers

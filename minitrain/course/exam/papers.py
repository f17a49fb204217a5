"""Each student's paper and its key, drawn from the instructor's secret seed and the student's id."""

import csv
import hmac
import io
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from random import Random

from minitrain.course.exam.broken_run import broken_run
from minitrain.course.exam.questions import NUMERICAL, Question
from minitrain.course.exam.rosters import Candidate
from minitrain.course.gradebook import cell
from minitrain.course.output import render
from minitrain.errors import UsageError, printable

KINDS = NUMERICAL | {"bug": broken_run}
KEYS = "keys/keys.json"
_SEED_CHARACTERS = 16


@dataclass(frozen=True)
class Paper:
    student: Candidate
    code: str  # It is printed on the paper, and tells the marker whose key to use.
    questions: list[Question]


def draw_papers(roster: Sequence[Candidate], seed: str, kinds: Sequence[str]) -> list[Paper]:
    """A paper does not depend on the rest of the roster, so a student can be added later."""
    if len(seed) < _SEED_CHARACTERS:
        raise UsageError(
            f"a seed of fewer than {_SEED_CHARACTERS} characters can be found from one paper by trying; "
            "give a longer one, or leave --seed out"
        )

    def secret(student: Candidate, purpose: str) -> bytes:
        """Each question has a generator of its own, so the numbers in one say nothing about another."""
        return hmac.digest(seed.encode(), f"{purpose} {student.id}".encode(), "sha256")

    return [
        Paper(
            one,
            "P" + secret(one, "code").hex()[:10].upper(),
            [KINDS[kind](Random(secret(one, kind))) for kind in kinds],
        )
        for one in roster
    ]


def exam_files(papers: Sequence[Paper], seed: str) -> dict[str, bytes]:
    """Only papers/ is for students."""
    files, sheet = {}, io.StringIO()
    table = csv.writer(sheet)
    table.writerow(["paper", "id", "name", *(f"q{n}" for n, _ in enumerate(papers[0].questions, 1))])
    for paper in papers:
        name = re.sub(r"\W+", "_", paper.student.id)[:60] + f"-{paper.code}.md"
        who = re.sub(
            r"[\\`*_\[\]<>&]", r"\\\g<0>", printable(f"{paper.student.name} ({paper.student.id})")
        ).strip()
        files[f"papers/{name}"] = render("exam-paper.md", paper=paper, who=who)
        files[f"keys/{name}"] = render("exam-key.md", paper=paper, who=who)
        table.writerow([paper.code, cell(paper.student.id), cell(paper.student.name)])
    keys = json.dumps({"seed": seed, "papers": [asdict(paper) for paper in papers]}, indent=1)
    return files | {KEYS: keys.encode(), "answers.csv": sheet.getvalue().encode()}


def read_papers(folder: Path) -> list[Paper]:
    try:
        return [
            Paper(
                Candidate(**paper["student"]), paper["code"], [Question(**one) for one in paper["questions"]]
            )
            for paper in json.loads((folder / KEYS).read_bytes())["papers"]
        ]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{folder} has no readable {KEYS}; give the folder that `exam make` wrote"
        ) from error

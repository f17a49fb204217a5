"""The question that shows what `minitrain check` printed for one of the gallery's bugs, and asks which it is."""

import re
from functools import cache
from random import Random

from minitrain.course.exam.questions import Question
from minitrain.course.gallery.bug import Bug
from minitrain.course.gallery.hunts import GALLERY, evidence
from minitrain.errors import RunError

_LETTERS = "ABCDEF"
# Several bugs show first in each of these ways, and the evidence alone would not tell them apart.
_ALIKE = ("one step late", "the gradient that the loss hands to")


def broken_run(rng: Random) -> Question:
    """The choices are drawn first and the bug among them, so the list says nothing about the key."""
    bugs = [bug for bug in GALLERY if bug.tool == "check"]
    rng.shuffle(bugs)
    choices = dict(zip(_LETTERS, {_look(bug): bug for bug in bugs}.values(), strict=False))
    key = rng.choice(_LETTERS)
    number = GALLERY.index(choices[key]) + 1
    listed = "\n".join(f"- {letter}. {bug.description}" for letter, bug in choices.items())
    return Question(
        "A trainer has one bug. `minitrain check` ran it on several ranks and in one process, and compared every "
        f"tensor of the two runs. Which bug is it?\n\n```\n{_recorded(number)}\n```\n\n{listed}",
        "",
        key,
        f"Hunt {number}. {choices[key].description}",
    )


def _look(bug: Bug) -> str:
    return next((sign for sign in _ALIKE if sign in " ".join(bug.shows)), bug.description)


@cache
def _recorded(number: int) -> str:
    bug = GALLERY[number - 1]
    text = evidence(bug)
    if not all(re.search(sign, text) for sign in bug.shows):
        raise RunError(f"the run of hunt {number} did not show its bug, so no paper was written:\n{text}")
    return text.strip()

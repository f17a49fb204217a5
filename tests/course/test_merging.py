"""`make carry` moves a student's work into a copy of the file in which other functions are filled in."""

import pytest

from minitrain.course.harness.manifest import CourseError
from minitrain.course.harness.merging import flattened, merge, statements

LATER = '''"""A layer."""

import os


def _helper():
    return "ours"


class Layer:
    def __init__(self):
        self.a = 1

    def forward(self, x):
        return x

    def later(self):
        return _helper(), os.sep
'''
STARTER = '''"""A layer."""


class Layer:
    def __init__(self):
        self.a = 1

    def forward(self, x):
        pass

    def later(self):
        raise NotImplementedError("Assignment 9, task later: Layer.later is not written yet")
'''
GIVEN = [statement.digest for _, statement in flattened(statements(LATER))]


def carried(*changes, into=LATER):
    work = STARTER
    for old, new in changes:
        assert old in work
        work = work.replace(old, new, 1)
    text = merge(work, into, ["Layer.forward"], [], GIVEN)
    names = {"text": text}
    exec(text, names)
    assert names["Layer"]().later() == ("ours", "/")
    return names


def test_a_function_comes_with_its_comments_imports_helpers_and_base_classes():
    own = "import math\n\n\ndef twice(f):\n    return lambda *a: 2 * f(*a)\n\n\nclass Base:\n    B = 3\n\n\n"
    names = carried(
        ("class Layer:", own + "class Layer(Base):"),
        ("    def forward", "    def _mine(self):\n        return 10\n\n    @twice\n    def forward"),
        ("pass", "return math.floor(x) + self._mine() + self.B  # Mine."),
    )
    assert names["Layer"]().forward(2.5) == 30 and "# Mine." in names["text"]


def test_a_change_to_given_code_holds_whichever_side_made_it():
    change = ("self.a = 1", "self.a = 7")
    assert carried(change)["Layer"]().a == carried(into=LATER.replace(*change))["Layer"]().a == 7


def test_a_helper_whose_name_other_code_needs_is_refused():
    with pytest.raises(CourseError, match="rename yours"):
        carried(("class Layer:", "def _helper():\n    return 1\n\n\nclass Layer:"))

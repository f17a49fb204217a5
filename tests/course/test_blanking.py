from textwrap import dedent

import pytest

from minitrain.course.blanking import drop_orphans, replace_body
from minitrain.course.imports import reachable
from minitrain.errors import UsageError

LAYER = dedent('''\
    """A layer."""

    import math

    from minitrain.tools import Shape, fast

    # The secret.
    _MAGIC = 3
    _SHARED = 4


    class Layer:
        def forward(
            self, x: Shape
        ) -> int:
            """The specification."""
            # How it is done.
            return self._helper(fast(x)) + self.size() + _SHARED
            # And an afterthought.

        @staticmethod
        def _helper(x):
            return math.sqrt(x) * _MAGIC

        def size(self):
            # A comment before the first statement.
            return _SHARED
    ''')
TOOLS = '"""How to be fast."""\n\nimport os\n\nShape = tuple\n\n\ndef fast(x):\n    return os.nice(x)\n'


def test_a_body_goes_with_its_comments_and_everything_else_stays():
    start, end = LAYER.index("        # How"), LAYER.index("\n    @staticmethod")
    assert replace_body(LAYER, "Layer.forward", "pass") == f"{LAYER[:start]}        pass\n{LAYER[end:]}"
    assert replace_body(LAYER, "Layer.size", "pass").endswith("def size(self):\n        pass\n")


@pytest.mark.parametrize("name", ["Layer.backward", "Layer", "forward"])
def test_a_name_that_is_no_function_is_refused(name):
    with pytest.raises(UsageError, match=name):
        replace_body(LAYER, name, "pass")


def test_what_only_the_answer_used_goes_with_it():
    originals = {"minitrain/layer.py": LAYER, "minitrain/tools.py": TOOLS}
    blanked = originals | {"minitrain/layer.py": replace_body(LAYER, "Layer.forward", "pass")}
    layer, tools = drop_orphans(blanked, originals, ["minitrain/layer.py"]).values()
    assert not any(
        word in layer + tools for word in ("_helper", "staticmethod", "_MAGIC", "secret", "fast", "os\n")
    )
    assert all(kept in layer for kept in ("import math", "tools import Shape\n", "_SHARED = 4", "def size"))
    assert "Shape = tuple" in tools


def test_imports_are_followed_into_functions_and_packages_but_not_for_type_checking():
    sources = {
        "p/__init__.py": "if TYPE_CHECKING:\n    import p.typed",
        "p/a.py": "def f():\n    from p.inner import b",
        **dict.fromkeys(["p/inner/__init__.py", "p/inner/b.py", "p/inner/c.py", "p/typed.py"], ""),
    }
    assert list(reachable(sources, ["p/a.py"])) == [
        "p/__init__.py",
        "p/a.py",
        "p/inner/__init__.py",
        "p/inner/b.py",
    ]

"""A student's work moves into a file that has changed around it."""

from textwrap import dedent

from minitrain.course.harness.lifting import closest, lift

BASE = dedent('''\
    """A layer."""

    import math

    from minitrain.gone import unused

    _GAIN = 2


    def _old(x):
        return _GAIN * x


    class Layer:
        def __init__(self):
            self.a = 1

        def forward(self, x):
            raise NotImplementedError

        def backward(self, dy):
            raise NotImplementedError

        def size(self):
            return 1

        def _scaled(self, x):
            return 3 * x
    ''')
PRESENT = dedent('''\
    """A layer."""

    from os import sep as tau

    _GAIN = "another thing"


    def added():
        return _GAIN, tau, _helper()


    def _helper():
        return "today's"


    class Layer:
        def __init__(self, b=5):
            self.a, self.b = 1, b

        def forward(self, x):
            raise NotImplementedError

        def backward(self, dy):
            raise NotImplementedError

        def size(self):
            return 1

        def _scaled(self, x, factor):
            return factor * x
    ''')


def lifted(*changes, base=BASE):
    work = base
    for old, new in changes:
        assert old in work
        work = work.replace(old, new, 1)
    text = lift("minitrain/nn/a.py", work, base, PRESENT, ["Layer.forward", "Layer.backward"], released=True)
    names = {"text": text}
    exec(text, names)
    assert names["added"]() == ("another thing", "/", "today's")
    assert (names["Layer"]().b, names["Layer"]()._scaled(2, 4)) == (5, 8)
    return names


def forward(body):
    return "raise NotImplementedError", body


def test_a_function_comes_with_its_comments_and_the_old_names_that_it_uses():
    names = lifted(forward("return math.floor(x)  # Mine."))
    assert names["Layer"]().forward(2.5) == 2 and "# Mine." in names["text"]
    assert lifted(forward("return _old(x) + self._scaled(x)"))["Layer"]().forward(1) == 5


def test_the_students_names_and_todays_do_not_disturb_each_other():
    own = "from math import tau\n\n\ndef _helper():\n    return tau\n\n\nclass Layer:"
    assert 6.28 < lifted(("class Layer:", own), forward("return _helper()"))["Layer"]().forward(0) < 6.29


def test_the_students_changes_to_other_functions_hold():
    layer = lifted(("self.a = 1", "self.a = 1\n        self.c = 7"), ("return 1", "return 9"))["Layer"]()
    assert (layer.c, layer.size()) == (7, 9)


def test_decorators_base_classes_and_statements_come_in_a_working_order():
    own = dedent("""\
        try:
            from functools import cache
        except ImportError:
            cache = None
        A, B = 3, 4

        def twice(f):
            return lambda *a: 2 * f(*a)

        class Mixin:
            def backward(self, dy):
                return dy + A + B

        class Layer(Mixin):
            START = 10""")
    layer = lifted(
        ("class Layer:", own),
        ("    def forward(self, x):", "    @twice\n    @cache\n    def forward(self, x, start=START):"),
        forward("return x + start"),
        ("    def backward(self, dy):\n        raise NotImplementedError\n", ""),
    )["Layer"]()
    assert (layer.forward(1), layer.backward(1)) == (22, 8)


def test_other_indentation_is_no_obstacle():
    assert lifted(forward("return -x"), base=BASE.replace("    ", "\t"))["Layer"]().forward(1) == -1


def test_moved_modules_are_found_however_they_were_imported():
    from minitrain.comm.shared_errors import on_first_rank

    for imports, name in [
        ("from minitrain.train.together import on_first_rank", "on_first_rank"),
        ("from ..train.together import on_first_rank as first", "first"),
        ("from minitrain.train.together import *", "on_first_rank"),
        ("from minitrain.train import together", "together.on_first_rank"),
        ("import minitrain.train.together as t", "t.on_first_rank"),
        ("import minitrain.train.together", "minitrain.train.together.on_first_rank"),
    ]:
        at_the_top = lifted(("import math", imports), forward(f"return {name}"))
        assert at_the_top["Layer"]().forward(0) is on_first_rank
        if "*" not in imports:
            assert lifted(forward(f"{imports}; return {name}"))["Layer"]().forward(0) is on_first_rank


def test_the_starter_that_work_began_from_is_recognised():
    for source in (BASE, PRESENT):
        assert closest(source.replace("raise NotImplementedError", "return 0"), [BASE, PRESENT]) == source

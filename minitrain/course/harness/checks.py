"""What graded tests are written with: seeded inputs, and comparisons that say what differed and why."""

import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from .failures import ROOT, Wrong
from .manifest import SEED_VARIABLE, read_assignment

Test = TypeVar("Test", bound=Callable[..., None])
_LIKELY, _REMEMBER = "Likely mistake: ", "Remember: "
POSTED: dict[str, dict[str, Any]] = {}


def seed() -> int:
    return int(os.environ.get(SEED_VARIABLE) or read_assignment(ROOT).seed)


def random(*key: object) -> np.random.Generator:
    """A stream that depends on the instructor's seed and the key alone, so any rank can redraw another's."""
    return np.random.default_rng(zlib.crc32(repr((seed(), *key)).encode()))


def on_ranks(*sizes: int, collectives: str = "ordered") -> Callable[[Test], Test]:
    """Run `test(comm)` under mpirun, on a group of each of these sizes."""

    def mark(test: Test) -> Test:
        vars(test).update(sizes=sizes, collectives=collectives)
        return test

    return mark


def post(name: str, value: float, *, lower_is_better: bool = False) -> None:
    """Put a figure on Gradescope's leaderboard, whether or not the task goes on to pass. Not for `on_ranks` tests."""
    POSTED[name] = {"name": name, "value": float(value), "order": "asc" if lower_is_better else "desc"}


def remember(rule: str) -> str:
    """In place of a likely mistake: something that is true, and that the code seems to break."""
    return _REMEMBER + rule


def expect(condition: object, problem: str, likely: str = "") -> None:
    """`likely` describes a mistake, unless it comes from `remember`."""
    if not condition:
        label = "" if likely.startswith(_REMEMBER) else _LIKELY
        raise Wrong(f"{problem}\n{label}{likely}" if likely else problem)


def symptom(error: BaseException) -> str:
    """A failure's message without its diagnosis, for a test that knows a better one."""
    return str(error).partition(f"\n{_LIKELY}")[0].partition(f"\n{_REMEMBER}")[0]


def expect_close(
    what: str,
    got: Any,
    want: Any,
    likely: str = "",
    *,
    suspects: Mapping[str, Any] | None = None,
    tolerance: float = 1e-9,
) -> None:
    """Compare shapes, then values. `suspects` maps known mistakes to the values that they would give."""
    expect(got is not None, f"{what} is None.", "a missing return, or a result that was never stored.")
    got, want = np.asarray(got), np.asarray(want)
    expect(got.dtype != object, f"{what} is not made of numbers: {str(got)[:200]}", likely)
    for mistake, value in (suspects or {}).items():
        if np.shape(value) == got.shape and _close(got, np.asarray(value), tolerance).all():
            likely = mistake
            break
    expect(got.shape == want.shape, f"{what} has shape {got.shape}, but should have {want.shape}.", likely)
    wrong = ~_close(got, want, tolerance)
    if wrong.any():
        first = tuple(int(index) for index in np.argwhere(wrong)[0])
        where = f" in {wrong.sum()} of {wrong.size} places; at {list(first)}" if want.ndim else ":"
        digits = 8 if tolerance else 17
        values = f"it is {got[first]:.{digits}g}, but should be {want[first]:.{digits}g}"
        expect(False, f"{what} is wrong{where} {values}.", likely)


def _close(got: Any, want: Any, tolerance: float) -> Any:
    scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
    return np.isclose(got, want, rtol=0, atol=tolerance * scale)

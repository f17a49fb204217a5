"""The pytest plugin of a starter: selects tasks, starts mpirun, words failures and reports to the grader."""

import json
import os
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from .checks import POSTED
from .failures import NOT_WRITTEN, ROOT, UNWRITTEN, Wrong, explain, require_own_code
from .hints import after_a_failure
from .manifest import read_assignment
from .processes import watch
from .score import REPORT_VARIABLE

_ASSIGNMENT = pytest.StashKey[Any]()
_failure_on_ranks: dict[pytest.Function, str] = {}  # Empty for a test that passed.
_summary: dict[str, Any] = {"collected": 0, "passed": 0, "failure": ""}


def pytest_configure(config: pytest.Config) -> None:
    assignment = config.stash[_ASSIGNMENT] = read_assignment(ROOT)
    tests = {task.name: str(ROOT / task.tests) for task in assignment.tasks if not task.is_hidden}
    # `-k TASK` means that task exactly, not every test with that word in its name.
    if config.option.keyword in tests:
        config.args, config.option.keyword = [tests[config.option.keyword]], ""
    elif config.args_source != pytest.Config.ArgsSource.ARGS:
        config.args = list(tests.values())  # In the handout's order.


@pytest.fixture
def comm() -> None:
    """Only the ranks have a Communicator; see `on_ranks`."""


def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if not hasattr(pyfuncitem.function, "sizes"):
        return None
    if pyfuncitem not in _failure_on_ranks:
        items = pyfuncitem.session.items
        rest = [item for item in items[items.index(pyfuncitem) :] if item.path == pyfuncitem.path]
        _run_on_ranks([i for i in rest if isinstance(i, pytest.Function) and hasattr(i.function, "sizes")])
    if failure := _failure_on_ranks[pyfuncitem]:
        raise Wrong(failure)
    return True


def _run_on_ranks(items: list[pytest.Function]) -> None:
    """Note the verdict on each test, up to the first that fails. Later ones will get a new job."""
    from minitrain.comm.supervision.spawn import start_ranks

    ranks = max(size for item in items for size in item.function.sizes)
    seconds = items[0].config.stash[_ASSIGNMENT].task_seconds
    with tempfile.TemporaryDirectory(prefix="minitrain-ranks-") as folder:
        arguments = ["-u", "-m", "harness.ranks", folder, items[0].path, *(item.name for item in items)]
        path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
        job = start_ranks(ranks, arguments, {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"})
        status, output = watch(job, seconds)
        if printed := output.partition("\n=====================")[0].rstrip():  # Without mpirun's notice.
            print(printed)
        for item in items:
            if len(list(Path(folder).glob(f"{item.name}.*.passed"))) == ranks:
                failure = ""
            elif reports := sorted(Path(folder).glob(f"{item.name}.*.failed")):
                failure = reports[0].read_text(encoding="utf-8")
            elif status is None:
                failure = f"The ranks were stopped after {seconds:g} s. Look for a loop that never ends."
            else:
                failure = f"A rank exited or crashed (status {status}).\n{output[-1500:]}"
            _failure_on_ranks[item] = failure
            if failure:
                return


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    yield
    require_own_code()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.excinfo is not None:
        report.outcome, report.longrepr = "failed", _message(item, call.excinfo.value)
        _summary["failure"] = _summary["failure"] or report.longrepr
    elif call.when == "call":
        _summary["passed"] += 1
    return report


def _message(item: pytest.Item, error: BaseException) -> str:
    assignment, text = item.config.stash[_ASSIGNMENT], explain(error)
    task = next((task for task in assignment.tasks if ROOT / task.tests == item.path.resolve()), None)
    if not (unwritten := UNWRITTEN.search(text)):
        return f"{item.name}\n{text}{after_a_failure(task) if task else ''}"
    number, name, function = unwritten.groups()
    if int(number) != assignment.number:
        return f"This needs task {name} of assignment {number}: {function} {NOT_WRITTEN}."
    if task and name != task.name and not function.endswith(".py"):
        return f"This needs task {name} first: {function} {NOT_WRITTEN}."
    return f"{function} {NOT_WRITTEN}."


def pytest_exception_interact(call: pytest.CallInfo[Any], report: Any) -> None:
    if isinstance(report, pytest.CollectReport) and call.excinfo is not None:
        error = call.excinfo.value
        text = explain(error.__cause__ or error)
        unwritten = UNWRITTEN.match(text)
        report.longrepr = _summary["failure"] = (
            f"{unwritten[3]} {NOT_WRITTEN}." if unwritten else f"The code cannot be imported:\n{text}"
        )


def pytest_sessionfinish(session: pytest.Session) -> None:
    if report := os.environ.get(REPORT_VARIABLE):
        summary = _summary | {"collected": session.testscollected, "posted": list(POSTED.values())}
        Path(report).write_text(json.dumps(summary), encoding="utf-8")

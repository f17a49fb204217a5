"""An oracle that did not run has proved nothing, so here a skip is a failure."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"an oracle may not be skipped: {report.longrepr}"
    return report

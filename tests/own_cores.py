"""A pytest plugin that gives each xdist worker, and the jobs that it starts, a share of the cores to itself.

A rank that waits yields its core. If that goes to the other worker's test, and not to the rank that is waited
for, every collective takes a whole time slice.
"""

import os


def pytest_configure():
    if hasattr(os, "sched_setaffinity") and (worker := os.environ.get("PYTEST_XDIST_WORKER")):
        cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)

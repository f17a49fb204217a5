"""No work is lost, and no traceback shown, when stdout or stderr has no reader."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from minitrain.streams import ForgivingStream
from tests.jobs import PATIENCE

TRAIN = "-m minitrain.ddp --data fake --hidden 8 --steps 5 --log-every 1 --out run"
PLAN = "-m minitrain plan --parameters 1e9 --ranks 4"


def python(arguments, redirection=""):
    """With stdout a pipe whose reader has already left."""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stdout:
        command = ["sh", "-c", f'exec "$0" {arguments} {redirection}', sys.executable]
        return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=PATIENCE)


@pytest.mark.parametrize("redirection", ["", "2>&-", "<&- >&- 2>&-"])
def test_training_finishes(redirection):
    job = python(TRAIN, redirection)
    assert (job.returncode, job.stderr) == (0, "")
    steps = [json.loads(line)["step"] for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert steps == [1, 2, 3, 4, 5]
    assert Path("run/checkpoint.h5").exists() and Path("run/summary.json").exists()


@pytest.mark.parametrize(
    ("arguments", "redirection", "status"),
    [(PLAN, ">&-", 0), (PLAN, "", 141), ("-m minitrain --help", "", 0), (f"{PLAN} --wrong", "2>&1", 2)],
)
def test_a_command_keeps_its_status_and_says_nothing(arguments, redirection, status):
    job = python(arguments, redirection)
    assert (job.returncode, job.stderr) == (status, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_not_forgiven():
    with pytest.raises(OSError, match="No space"), open("/dev/full", "wb", buffering=0) as full:
        ForgivingStream(full).write(b"results")

"""Where commands write, and what they say when they cannot."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from minitrain.cli import data
from minitrain.cli.common.outputs import claim_file
from minitrain.cli.main import main
from minitrain.errors import UsageError


def test_a_file_is_replaced_only_on_request_and_its_folder_is_made():
    out = Path("new/table.csv")
    claim_file(out, overwrite=False)
    out.write_text("mine")
    with pytest.raises(UsageError, match="--overwrite"):
        claim_file(out, overwrite=False)
    claim_file(out, overwrite=True)
    assert out.read_text() == "mine"


@pytest.mark.parametrize(("code", "status"), [(errno.ENOSPC, 1), (errno.EACCES, 2)])
def test_a_full_disk_is_a_failure_but_a_wrong_path_is_bad_input(code, status, monkeypatch, capsys):
    def fail(args):
        raise OSError(code, "the cause")

    monkeypatch.setattr(data, "run", fail)
    assert main(["data", "fetch", "mnist"]) == status
    assert "the cause" in capsys.readouterr().err


def test_a_reader_that_has_left_is_no_error_to_print():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "minitrain", "plan", "--parameters", "1e9"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")

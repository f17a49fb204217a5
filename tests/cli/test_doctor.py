"""`minitrain doctor`, on this installation and on broken ones. test_starting_mpi.py has the wrong mpirun."""

import os
from pathlib import Path

import pytest

from minitrain.cli import doctor
from minitrain.cli.main import main
from minitrain.comm.supervision.spawn import find_mpirun


@pytest.fixture(autouse=True)
def _activated(monkeypatch):
    """A bare environment, without what MPI has set in this process's."""
    for name in list(os.environ):
        if name.startswith(("PMI", "OMPI_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", f"{Path(find_mpirun()).parent}{os.pathsep}{os.environ['PATH']}")


def examine(capsys, *flags):
    status = main(["doctor", *flags])
    return status, capsys.readouterr().out


def test_a_sound_installation_passes_every_check(capsys):
    status, text = examine(capsys)
    assert status == 0, text
    for subject in ("MPI library", "launcher", "2-rank job", "equal bits", "data"):
        assert f"ok      {subject}" in text
    assert "BLAS threads" in text
    assert "minitrain data fetch NAME" in text
    assert text.endswith("Ready to train.\n")


def test_each_problem_comes_with_its_remedy(capsys, monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "/nowhere/libmpi.so")
    monkeypatch.setenv("MINITRAIN_DATA", "data")
    monkeypatch.setitem(doctor._EXTRAS, "not_installed", ("nothing", "some-package"))
    Path("data").mkdir()
    Path("data/mnist.npz").write_text("<html>Not Found</html>")
    status, text = examine(capsys)
    assert status == 1
    assert "PROBLEM MPI library   no MPI library could be loaded" in text
    assert "-> unset MPI4PY_LIBMPI" in text
    assert "mnist.npz" in text
    assert "-> move it away, then: minitrain data fetch mnist" in text
    assert "pip install some-package" in text
    assert text.endswith("2 problems to mend.\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ('shift 2; "$@"; "$@"', "separate one-rank jobs"),  # With no variable to give them away.
        ("echo no slots available >&2; exit 1", "no slots available"),
        ("sleep 1000", "no answer in 15 s"),
    ],
)
def test_a_bad_mpirun_on_path_is_found(capsys, monkeypatch, script, complaint):
    impostor = Path("mpirun").absolute()
    impostor.write_text(f"#!/bin/sh\n{script}\n")
    impostor.chmod(0o755)
    monkeypatch.setenv("PATH", f"{impostor.parent}{os.pathsep}{os.environ['PATH']}")
    status, text = examine(capsys, "--timeout", "15")
    assert status == 1
    (line,) = [line for line in text.splitlines() if line.startswith("PROBLEM")]
    assert f"with {impostor}: " in line
    assert complaint in line
    assert f"start jobs with {find_mpirun()}" in text


def test_it_refuses_to_run_under_mpirun(capsys, monkeypatch):
    monkeypatch.setenv("PMI_RANK", "0")
    assert main(["doctor"]) == 2
    assert "without mpirun" in capsys.readouterr().err


@pytest.mark.slow
def test_a_product_that_is_one_bit_off_on_one_rank_is_found(monkeypatch):
    Path("sitecustomize.py").write_text("""
import os
if "2" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
    import numpy as np
    from minitrain import nn
    forward = nn.Linear.forward
    def rounded_up(*arguments):
        y, cache = forward(*arguments)
        return (np.nextafter(y, np.inf) if y.dtype == np.float32 else y), cache
    nn.Linear.forward = rounded_up
""")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    finding = doctor._equal_bits(find_mpirun(), 120)
    assert finding.verdict == "PROBLEM"
    assert "zero3 on 2 in fp32" in finding.text and "ddp on 3 in fp32" in finding.text
    assert "on 1" not in finding.text and "fp64" not in finding.text


def test_a_slurm_shell_is_told_what_a_typed_mpirun_needs(monkeypatch):
    monkeypatch.setattr(doctor, "_trial", lambda *_: ("MPICH 5", ""))
    monkeypatch.setattr(doctor, "_equal_bits", lambda *_: doctor.Finding(doctor.OK, "", ""))
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    monkeypatch.delenv("HYDRA_LAUNCHER", raising=False)
    assert "export SLURM_OVERLAP=1" in [finding.remedy for finding in doctor._mpi(1)]
    monkeypatch.setenv("SLURM_OVERLAP", "1")
    assert doctor.PROBLEM not in [finding.verdict for finding in doctor._mpi(1)]

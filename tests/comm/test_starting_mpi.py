"""A launcher that does not match the library. `make test-openmpi` sets OTHER_MPIRUN, once each way round."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from minitrain.comm.supervision.spawn import find_mpirun, run_ranks
from tests.jobs import PATIENCE, run_job

TRAIN = ["-m", "minitrain.ddp", "--data", "fake", "--steps", "0"]


@pytest.fixture
def other_mpirun():
    return os.environ.get("OTHER_MPIRUN") or pytest.skip("needs a second MPI; run make test-openmpi")


def alone(**env):
    command = [sys.executable, *TRAIN]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=PATIENCE)


def test_the_other_implementations_mpirun_is_explained_once(other_mpirun):
    job = run_job(3, TRAIN, mpirun=other_mpirun)
    assert job.returncode == 2
    assert job.stderr.count("the launcher does not match the MPI library") == 1
    assert find_mpirun() in job.stderr
    assert "Traceback" not in job.stderr
    assert not Path("runs").exists()


def test_a_library_program_is_stopped_too(other_mpirun):
    job = run_job(
        2, ["-c", "import minitrain; minitrain.Communicator(); print('alone')"], mpirun=other_mpirun
    )
    assert job.returncode != 0
    assert "the launcher does not match the MPI library" in job.stderr
    assert "alone" not in job.stdout


def test_doctor_finds_the_other_mpirun_on_path(other_mpirun):
    env = os.environ | {"PATH": f"{Path(other_mpirun).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "-m", "minitrain", "doctor"]
    job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert job.returncode == 1
    assert f"with {other_mpirun}: the launcher does not match the MPI library" in job.stdout
    assert f"start jobs with {find_mpirun()}" in job.stdout


def test_a_scheduler_that_starts_separate_jobs_is_noticed():
    job = alone(SLURM_STEP_NUM_TASKS="4")
    assert job.returncode == 2
    assert "4 separate one-rank jobs" in job.stderr


def test_one_process_in_an_interactive_slurm_shell_trains():
    job = alone(
        SLURM_STEP_NUM_TASKS="4",
        SLURM_PROCID="0",
        SLURM_PTY_PORT="40000",
        PMI_RANK="0",
        PMI_SIZE="4",
        PMIX_RANK="0",
    )
    assert job.returncode == 0, job.stderr


@pytest.mark.skipif("openmpi" in sys.prefix, reason="Open MPI speaks PMIx")
def test_pmix_is_refused_with_the_bundled_mpich():
    job = alone(PMIX_RANK="0", SLURM_PROCID="0")
    assert job.returncode == 2 and "--mpi=pmi2" in job.stderr


def test_a_job_that_we_start_in_a_slurm_job_does_not_go_through_srun():
    srun = Path("srun").absolute()
    srun.write_text("#!/bin/sh\nexit 1\n")
    srun.chmod(0o755)
    slurm = {
        "SLURM_JOBID": "1",
        "SLURM_NODELIST": "localhost",
        "SLURM_NNODES": "1",
        "SLURM_TASKS_PER_NODE": "2",
    }
    env = slurm | {"PATH": f"{srun.parent}{os.pathsep}{os.environ['PATH']}"}
    job = run_ranks(2, ["-c", "print('here')"], env=env, timeout=PATIENCE)
    assert job.stdout.count("here") == 2, job.stderr


def test_the_wheels_library_is_loaded_where_mpi4py_would_not_look():
    """As with a system's Python, whose prefix is /usr while pip installs under /usr/local."""
    program = """import os, sys
sys.exec_prefix = sys.base_exec_prefix = "/usr"
import minitrain
print(minitrain.Communicator().size, os.environ.get("MPI4PY_LIBMPI"))"""
    job = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE)
    assert job.stdout == "1 None\n", job.stderr


def test_a_missing_library_is_explained():
    job = alone(MPI4PY_LIBMPI="/nowhere/libmpi.so")
    assert job.returncode == 2
    assert "no MPI library could be loaded" in job.stderr
    assert "Traceback" not in job.stderr


@pytest.mark.slow
def test_a_job_that_overruns_is_removed():
    program = "import os, time; os.mkdir(str(os.getpid())); time.sleep(1000)"
    with pytest.raises(subprocess.TimeoutExpired):
        run_ranks(2, ["-c", program], timeout=8)
    pids = [int(path.name) for path in Path().iterdir()]
    assert len(pids) == 2
    time.sleep(1)
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

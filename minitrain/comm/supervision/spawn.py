"""Start a job from Python, with the `mpirun` that belongs to this environment."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from minitrain.errors import UsageError
from minitrain.machine import bundled_mpirun

# Open MPI needs these to run more ranks than cores, or in a container. MPICH ignores them, but would
# reject the equivalent flags.
_OPEN_MPI = {
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
# In a Slurm job MPICH would start its ranks with srun, which waits for ever for the cores of the caller's step.
_MPICH = {"HYDRA_LAUNCHER": "fork"}


def find_mpirun() -> str:
    """This environment's own, unless MPI4PY_LIBMPI chooses another library; else the one on PATH."""
    if (found := bundled_mpirun() or shutil.which("mpirun")) is None:
        raise UsageError(
            "there is no mpirun beside this Python or on PATH; install one with: pip install mpich"
        )
    return found


def start_ranks(
    ranks: int, arguments: Sequence[object], env: Mapping[str, str] | None = None, mpirun: str | None = None
) -> subprocess.Popen[str]:
    """Start `mpirun -n RANKS python ARGUMENTS…`, with its output piped. `env` adds to the environment."""
    return start_command([mpirun or find_mpirun(), "-n", ranks, sys.executable, *arguments], env)


def start_command(
    command: Sequence[object],
    env: Mapping[str, str] | None = None,
    *,
    own_session: bool = False,
    folder: Path | None = None,
) -> subprocess.Popen[str]:
    return subprocess.Popen(
        list(map(str, command)),
        env={**_OPEN_MPI, **_MPICH, **os.environ, **(env or {})},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=own_session,
    )


def run_ranks(
    ranks: int,
    arguments: Sequence[object],
    *,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    mpirun: str | None = None,
) -> subprocess.CompletedProcess[str]:
    return finish(start_ranks(ranks, arguments, env, mpirun), timeout)


def finish(job: subprocess.Popen[str], timeout: float | None) -> subprocess.CompletedProcess[str]:
    """Wait for a job's end. On a timeout or an interrupt, none of its processes is left behind."""
    with job:
        try:
            stdout, stderr = job.communicate(timeout=timeout)
        except BaseException:
            kill_tree(job.pid)
            raise
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)


def kill_tree(pid: int) -> None:
    """A process group would not do: launchers give their ranks groups of their own."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

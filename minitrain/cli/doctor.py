"""`minitrain doctor`. MPI is only ever started in other processes, since a broken one takes its process along."""

import argparse
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from minitrain import __version__, data
from minitrain.comm.supervision.mpi_init import under_mpirun
from minitrain.comm.supervision.spawn import find_mpirun, run_ranks
from minitrain.data.folders import data_folders
from minitrain.data.images.named_sets import PUBLISHED, find
from minitrain.errors import UsageError
from minitrain.machine import in_slurm_shell

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"
_SLURM_CURES = {"SLURM_OVERLAP", "HYDRA_LAUNCHER"}

# module: (what it is for, what to install)
_EXTRAS = {
    "matplotlib": ("plots and reports", "matplotlib"),
    "tensorboardX": ("--tensorboard", "tensorboardX"),
    "tokenizers": ("published language models", '".[hf]"'),
    "torchvision": ("--data torchvision:CLASS", "torchvision"),
    "torch": ("the PyTorch oracle", "torch"),
    "jax": ("the JAX oracles", '".[jax]"'),
    "mlx": ("the MLX oracle", '".[mlx]"'),
    "torch_xla": ("the torch-xla oracle", '".[xla]"'),
}

_PROBE = """
import numpy as np
from minitrain.cli.common.ranks import run_on_ranks
from minitrain.comm.supervision.mpi_library import library_name

def probe(world):
    total = world.all_reduce(np.array([world.rank + 1]))[0]
    if world.rank == 0:
        print(f"probe: {world.size} {total} {library_name()}")
    return 0

raise SystemExit(run_on_ranks(probe))
"""


class Finding(NamedTuple):
    verdict: str
    subject: str
    text: str
    remedy: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout", type=float, default=60, metavar="SECONDS", help="for each trial job (default: 60)"
    )


def run(args: argparse.Namespace) -> int:
    if under_mpirun():
        raise UsageError("doctor starts jobs of its own, so run it without mpirun")
    if not 0 < args.timeout <= 86400:
        raise UsageError("--timeout must be above 0 and at most a day")
    print(f"minitrain {__version__}, Python {platform.python_version()} ({sys.executable})\n")
    problems = 0
    for check in (_mpi(args.timeout), _blas(), _data(), _extras()):
        for finding in check:
            print(f"{finding.verdict:<8}{finding.subject:<14}{finding.text}", flush=True)
            if finding.remedy:
                print(f"{'':<22}-> {finding.remedy}", flush=True)
            problems += finding.verdict == PROBLEM
    print(f"\n{problems} problem{'s' * (problems > 1)} to mend." if problems else "\nReady to train.")
    return 1 if problems else 0


def _mpi(timeout: float) -> Iterator[Finding]:
    library, complaint = _trial(None, timeout)
    if not library:
        remedy = "pip install --force-reinstall mpich mpi4py"
        if "MPI4PY_LIBMPI" in os.environ:
            remedy = "unset MPI4PY_LIBMPI, or point it at an existing libmpi"
        yield Finding(PROBLEM, "MPI library", complaint, remedy)
        return
    yield Finding(OK, "MPI library", library)
    try:
        own = find_mpirun()
    except UsageError:
        remedy = "pip install mpich; on a cluster, load the module that the library belongs to"
        yield Finding(PROBLEM, "launcher", "there is no mpirun on PATH", remedy)
        return

    # The one on PATH matters most: it is what `mpirun` means at the prompt.
    typed, works = shutil.which("mpirun"), ""
    activate = f"activate this environment, or start jobs with {own}"
    if typed is None:
        yield Finding(NOTE, "launcher", f"{own} is not on PATH", activate)
    else:
        yield Finding(OK, "launcher", f"{typed} is on PATH")
    for mpirun in {os.path.realpath(path): path for path in (own, typed) if path}.values():
        if complaint := _trial(mpirun, timeout)[1]:
            remedy = f"put the mpirun of {library} first on PATH, or set MPI4PY_LIBMPI to this one's libmpi"
            yield Finding(PROBLEM, "2-rank job", f"with {mpirun}: {complaint}", activate if works else remedy)
        else:
            works = works or mpirun
            yield Finding(OK, "2-rank job", f"with {mpirun}: two ranks met and added their numbers")
    if library.startswith("MPICH") and in_slurm_shell() and not os.environ.keys() & _SLURM_CURES:
        text = "in this Slurm shell, a typed mpirun waits for ever for the cores that the shell holds"
        yield Finding(PROBLEM, "launcher", text, "export SLURM_OVERLAP=1")
    if library.startswith("Open MPI"):
        remedy = "add --oversubscribe for more ranks than cores; stop a run with SIGUSR1, not Ctrl-C"
        yield Finding(NOTE, "launcher", "Open MPI's mpirun is stricter than MPICH's", remedy)
    if works:
        yield _equal_bits(works, timeout)


def _equal_bits(mpirun: str, timeout: float) -> Finding:
    """The sums are ours, but equal bits also need a BLAS whose products depend on nothing but their operands."""
    try:
        job = run_ranks(3, ["-m", "minitrain.cli.equal_bits"], timeout=timeout, mpirun=mpirun)
    except subprocess.TimeoutExpired:
        return Finding(PROBLEM, "equal bits", f"no answer in {timeout:g} s", "raise --timeout")
    _, answered, differing = job.stdout.partition("differing:")
    if job.returncode or not answered:
        return Finding(PROBLEM, "equal bits", f"the trial failed: {_complaint(job)}")
    if differing := differing.partition("\n")[0].strip():
        remedy = "training works, but --exact does not hold here; try a NumPy built on OpenBLAS (docs/platforms.md)"
        return Finding(PROBLEM, "equal bits", f"other weights than in one process: {differing}", remedy)
    return Finding(OK, "equal bits", "DDP and ZeRO-1/2/3 on 1, 2 and 3 ranks, in fp32 and fp64")


def _trial(mpirun: str | None, timeout: float) -> tuple[str, str]:
    """Run the probe alone, or on two ranks. Returns the library's name, or else what went wrong."""
    try:
        if mpirun is None:
            command = [sys.executable, "-c", _PROBE]
            job = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout)
        else:
            job = run_ranks(2, ["-c", _PROBE], timeout=timeout, mpirun=mpirun)
    except subprocess.TimeoutExpired:
        return "", f"no answer in {timeout:g} s; a firewall or a host name that does not resolve can do that"
    except OSError as error:
        return "", str(error)
    answer = job.stdout.partition("probe: 1 1 " if mpirun is None else "probe: 2 3 ")[2]
    if job.returncode == 0 and answer:
        return answer.splitlines()[0], ""
    if mpirun and "probe: 1 1 " in job.stdout:
        return "", "it started separate one-rank jobs, so it does not belong to this library"
    return "", _complaint(job)


def _complaint(job: subprocess.CompletedProcess[str]) -> str:
    lines = [line for line in (job.stderr or job.stdout).splitlines() if any(map(str.isalpha, line))]
    ours = [
        line.removeprefix("minitrain: error: ") for line in lines if line.startswith("minitrain: error: ")
    ]
    return " ".join(ours[:1] or lines[-3:]) or f"it ended with status {job.returncode} and no result"


def _blas() -> Iterator[Finding]:
    from threadpoolctl import threadpool_info, threadpool_limits

    with threadpool_limits(1, user_api="blas"):
        pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    remedy = "export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 VECLIB_MAXIMUM_THREADS=1"
    if not pools and os.environ.get("VECLIB_MAXIMUM_THREADS") == "1":
        text = "Accelerate is asked for one thread, if minitrain is imported before NumPy"
        yield Finding(NOTE, "BLAS threads", text, "for any order of imports: export VECLIB_MAXIMUM_THREADS=1")
    elif not pools:
        yield Finding(NOTE, "BLAS threads", "this BLAS cannot be limited from Python", remedy)
    for pool in pools:
        name = f"{pool['internal_api']} {pool['version']}"
        if pool["num_threads"] == 1:
            yield Finding(OK, "BLAS threads", f"{name}: one thread per rank while training")
        else:
            yield Finding(PROBLEM, "BLAS threads", f"{name} keeps {pool['num_threads']} threads", remedy)


def _data() -> Iterator[Finding]:
    try:
        yield Finding(OK, "data", data.load("mnist-sample").description)
    except UsageError as error:
        yield Finding(PROBLEM, "data", str(error), "set MINITRAIN_CACHE to a folder that you can write to")
    missing = []
    for name in PUBLISHED:
        try:
            if find(name):
                yield Finding(OK, "data", data.load(name).description)
            else:
                missing.append(name)
        except UsageError as error:
            yield Finding(PROBLEM, "data", str(error), f"move it away, then: minitrain data fetch {name}")
    if missing:
        text = f"not in {data_folders()[0]}: {', '.join(missing)}"
        yield Finding(
            NOTE, "data", text, "minitrain data fetch NAME, or set MINITRAIN_DATA to where they are"
        )


def _extras() -> Iterator[Finding]:
    for module, (purpose, package) in _EXTRAS.items():
        if importlib.util.find_spec(module):
            yield Finding(OK, "extras", f"{module}, for {purpose}")
        else:
            yield Finding(NOTE, "extras", f"no {module}; for {purpose}: pip install {package}")

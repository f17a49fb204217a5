"""Start MPI, and notice when `mpirun` and the MPI library come from different implementations."""

import math
import os
import sys
from typing import Any

from minitrain.comm.supervision.mpi_init import initialize
from minitrain.errors import UsageError
from minitrain.machine import bundled_libmpi, bundled_mpirun, in_slurm_shell
from minitrain.streams import fill_closed_descriptors


def start_mpi(timeout: float = math.inf) -> Any:
    """Return mpi4py's MPI module, initialised."""
    fill_closed_descriptors()
    mpi = _load_mpi()
    library = library_name()
    if "OMPI_COMM_WORLD_SIZE" in os.environ and library.startswith("MPICH"):
        raise _mismatch("Open MPI's mpirun", library)
    if (
        "PMIX_RANK" in os.environ
        and "PMI_RANK" not in os.environ
        and library.startswith("MPICH")
        and bundled_libmpi()
    ):
        raise UsageError(
            "this job was started through PMIx, which the bundled MPICH does not speak. Start it with "
            "`srun --mpi=pmi2`, or set MPI4PY_LIBMPI to the cluster's own libmpi"
        )
    if not mpi.Is_initialized():
        initialize(mpi, timeout)
    # Otherwise N processes would each train alone, believing themselves the whole job.
    slurm = () if in_slurm_shell() else ("SLURM_STEP_NUM_TASKS",)
    for variable in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", *slurm):
        started = os.environ.get(variable, "")
        if started.isdigit():
            if int(started) > 1 and mpi.COMM_WORLD.size == 1:
                raise _mismatch(f"a launcher that made {started} separate one-rank jobs", library)
            break
    return mpi


def _load_mpi() -> Any:
    """Load the library without starting it: under the wrong launcher, starting aborts with no explanation."""
    import mpi4py

    mpi4py.rc(initialize=False, finalize=True)
    if bundled := "mpi4py.MPI" not in sys.modules and bundled_libmpi():
        os.environ["MPI4PY_LIBMPI"] = bundled
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        install = (
            "Reinstall it with `pip install --force-reinstall mpich`"
            if bundled
            else "Install one with `pip install mpich`"
        )
        raise UsageError(
            f"no MPI library could be loaded. {install}, or set MPI4PY_LIBMPI to "
            f"the path of your cluster's libmpi ({' '.join(str(error).split())})"
        ) from error
    finally:
        if bundled:
            del os.environ["MPI4PY_LIBMPI"]  # From here on it would read as the user's choice.
    return MPI


def library_name() -> str:
    """Such as "MPICH 5.0.2" or "Open MPI 5.0.11"."""
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"


def _mismatch(launcher: str, library: str) -> UsageError:
    bundled = bundled_mpirun()
    own = f"`{bundled}`" if bundled else "that library's mpirun"
    return UsageError(
        f"the launcher does not match the MPI library: this job was started by {launcher}, but mpi4py loaded "
        f"{library}. Start it with {own}, or set MPI4PY_LIBMPI to the launcher's own libmpi"
    )

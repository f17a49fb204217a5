"""Starting MPI is a collective too. It may wait for ever for a rank that has already died."""

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from minitrain.comm.supervision.errors import last_words

LEAST_TIMEOUT = 10.0  # While starting, ranks may be seconds apart just from importing.
_LOOK_SECONDS = 0.5
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
_HELPERS = ("hydra_pmi_proxy", "prte")  # MPICH's, and Open MPI's prterun and prted.


def under_mpirun() -> bool:
    return any(variable in os.environ for variable in _RANK_VARIABLES)


def rank_from_environment() -> int:
    """This process's rank according to its launcher. It is known even when MPI cannot start."""
    for variable in (*_RANK_VARIABLES, "SLURM_PROCID"):
        if os.environ.get(variable, "").isdigit():
            return int(os.environ[variable])
    return 0


def initialize(mpi: Any, timeout: float) -> None:
    """mpi4py's Init_thread holds the GIL, so no thread could watch it. The same call through ctypes does not."""
    init_thread = getattr(ctypes.CDLL(mpi.__file__), "MPI_Init_thread", None)
    with watching_start(timeout):
        if init_thread is None:
            mpi.Init_thread(mpi.THREAD_MULTIPLE)
        elif error := init_thread(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())):
            raise mpi.Exception(error)
    for comm in (mpi.COMM_WORLD, mpi.COMM_SELF):
        comm.Set_errhandler(mpi.ERRORS_RETURN)  # As mpi4py would have: errors become exceptions.


@contextmanager
def watching_start(timeout: float) -> Iterator[None]:
    """End the job if a rank dies or stays away during the block. No message can be sent to it yet."""
    started = threading.Event()
    watcher = threading.Thread(target=_watch, args=(started, timeout), name="minitrain start", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        started.set()
        watcher.join()


def _watch(started: threading.Event, timeout: float) -> None:
    waited, deadline = 0.0, max(timeout, LEAST_TIMEOUT)
    while not started.wait(_LOOK_SECONDS):
        waited += _LOOK_SECONDS
        # Look twice, since a missing rank may be one that is still being launched.
        if _a_rank_is_gone() and not started.wait(_LOOK_SECONDS) and _a_rank_is_gone():
            cause = "a rank ended before it had made its Communicator, so the job ends"
        elif waited >= deadline:
            cause = (
                f"some rank never arrived: rank {rank_from_environment()} waited {waited:g} s for all the ranks to "
                "make their first Communicator"
            )
        else:
            continue
        # Taking turns, only the first gets to speak.
        if not started.wait(min(rank_from_environment(), 8) / 2):
            last_words(f"minitrain: error: {cause}")
            os.kill(os.getpid(), signal.SIGKILL)  # The one way of ending that makes MPICH end the rest.


def _a_rank_is_gone() -> bool:
    """A launcher has one helper on each machine, and one child of that helper for each rank."""
    import psutil

    expected = os.environ.get("MPI_LOCALNRANKS") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "")
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if parent.name().startswith(_HELPERS) and expected.isdigit():
                alive = [child for child in parent.children() if child.status() != psutil.STATUS_ZOMBIE]
                return len(alive) < int(expected)
    return False

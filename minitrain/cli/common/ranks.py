"""Run a command on every rank of a job, printing a refusal or an interruption once."""

import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from minitrain.cli.common.messages import command_output, message_and_status, print_failure
from minitrain.comm.supervision.signals import noting_signals
from minitrain.errors import RunError, UsageError

if TYPE_CHECKING:
    from minitrain.comm import Communicator

_AGREEMENT_SECONDS = 3.0


class _Interruption:
    """Outside training there is nothing to save, so a signal ends the command, once MPI is there to end."""

    def __init__(self) -> None:
        self.number = 0
        self._armed = False

    def note(self, number: int) -> None:
        first, self.number = not self.number, self.number or number
        if first and self._armed:
            raise KeyboardInterrupt

    def arm(self) -> None:
        self._armed = True
        if self.number:
            raise KeyboardInterrupt


def run_on_ranks(command: Callable[["Communicator"], int]) -> int:
    interruption = _Interruption()
    with command_output(), noting_signals(interruption.note):
        from minitrain.comm import Communicator  # Only now: importing takes long enough to be interrupted.
        from minitrain.comm.supervision.mpi_init import rank_from_environment

        try:
            world = Communicator()
        except UsageError as error:
            if rank_from_environment() == 0:
                return print_failure(error)
            time.sleep(1)  # The launcher may end the job at the first exit, before rank 0 has spoken.
            return 2
        try:
            interruption.arm()
            return command(world)
        except (UsageError, RunError, OSError) as error:
            return _end(*message_and_status(error))
        except KeyboardInterrupt:
            received = signal.Signals(interruption.number or signal.SIGINT)
            return _end(f"minitrain: stopped by {received.name}", 128 + received)


def _end(cause: str, status: int) -> int:
    from minitrain.comm.supervision.job import this_job

    job = this_job()
    if not job.all_are_failing(_AGREEMENT_SECONDS):
        job.fail(cause, status)
    if job.rank == 0:
        print(cause, file=sys.stderr, flush=True)
    return status

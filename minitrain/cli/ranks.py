"""Run a command on every rank of a job, printing a refusal once."""

import time
from collections.abc import Callable

from minitrain.cli.main import report, tolerate_any_text
from minitrain.comm import CollectiveTimeout, Communicator
from minitrain.comm.starting import launched_rank
from minitrain.errors import RunError, UsageError

_AGREEMENT_SECONDS = 3.0


def run_on_ranks(command: Callable[[Communicator], int]) -> int:
    tolerate_any_text()
    try:
        world = Communicator()
    except UsageError as error:
        if launched_rank() != 0:
            time.sleep(1)  # The launcher may end the job at the first exit, before rank 0 has spoken.
        return report(error, quiet=launched_rank() != 0)
    try:
        return command(world)
    except (UsageError, RunError) as error:
        world.guard.timeout = _AGREEMENT_SECONDS
        try:
            world.barrier()
        except CollectiveTimeout:
            raise error from None  # Only some ranks failed, so the job has to be ended for the others.
        return report(error, quiet=world.rank != 0)

"""`minitrain.launch`: run a function on every rank of a new job, from a script or a notebook."""

import codecs
import numbers
import os
import selectors
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from minitrain.comm.communicator import Communicator
from minitrain.comm.supervision.mpi_init import under_mpirun
from minitrain.comm.supervision.remote_call import Mailbox
from minitrain.comm.supervision.spawn import find_mpirun, kill_tree, start_command
from minitrain.errors import RunError, UsageError

T = TypeVar("T")

MOST_RANKS = max(64, os.cpu_count() or 1)  # Each is a Python process, so a typo could exhaust the machine.
_LOOK_SECONDS = 0.05
_LAST_OUTPUT_SECONDS = 0.5  # For what a failing rank printed to pass through mpirun.


def launch(function: Callable[[Communicator], T], ranks: int = 4) -> list[T]:
    """Call `function(comm)` in `ranks` new processes under mpirun, and return their results by rank.

    Each rank gets a copy of the function and of what it refers to. What they print appears here. If one
    fails, all are ended and RunError is raised with its traceback, or UsageError if that is what it raised.
    """
    if under_mpirun():
        raise UsageError(
            "launch starts mpirun itself, but this process is already a rank. Start the program with plain "
            "`python`, or call function(minitrain.Communicator()). In a module that the ranks import, put "
            'launch under `if __name__ == "__main__":`'
        )
    if isinstance(ranks, bool) or not isinstance(ranks, numbers.Integral) or not 1 <= ranks <= MOST_RANKS:
        raise UsageError(f"ranks must be a whole number from 1 to {MOST_RANKS}, not {ranks!r}")
    if not callable(function):
        raise UsageError(f"launch needs a function of one Communicator, not a {type(function).__name__}")

    with tempfile.TemporaryDirectory(prefix="minitrain-launch-") as folder:
        mailbox = Mailbox(Path(folder))
        program = mailbox.send_call(function)
        # In a session of its own, the job hears of Ctrl-C only from here.
        with start_command([find_mpirun(), "-n", ranks, sys.executable, program], own_session=True) as job:
            try:
                _show_output(job, mailbox)
            finally:
                if job.poll() is None:
                    kill_tree(job.pid)
        if failure := mailbox.failure():
            raise failure
        if job.returncode or not all(mailbox.has_result(rank) for rank in range(ranks)):
            raise RunError(
                f"the job ended early, with status {job.returncode}: a rank crashed, was killed, or left "
                "while others waited for it. What is known of the cause was printed above"
            )
        return [mailbox.result(rank) for rank in range(ranks)]


def _show_output(job: subprocess.Popen[str], mailbox: Mailbox) -> None:
    """Until the job ends or a rank fails. A notebook shows what goes to sys.stdout, not to descriptor 1."""
    with selectors.DefaultSelector() as selector:
        for pipe, stream in ((job.stdout, sys.stdout), (job.stderr, sys.stderr)):
            assert pipe
            decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
            selector.register(pipe, selectors.EVENT_READ, (decoder, stream))
        deadline = None
        while deadline is None or time.monotonic() < deadline:
            ended = job.poll() is not None
            ready = selector.select(0 if ended else _LOOK_SECONDS)
            if ended and not ready:
                return
            for key, _ in ready:
                decoder, stream = key.data
                chunk = os.read(key.fd, 1 << 16)
                print(decoder.decode(chunk, final=not chunk), end="", file=stream, flush=True)
                if not chunk:
                    selector.unregister(key.fileobj)
            if deadline is None and mailbox.failure():
                deadline = time.monotonic() + _LAST_OUTPUT_SECONDS

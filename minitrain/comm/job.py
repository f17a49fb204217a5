"""This process as one rank of an MPI job: how it waits for the others, and how it ends.

MPI's own answer to a rank that raises or exits is to leave the others waiting for ever.
"""

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import cache
from types import TracebackType
from typing import Any, NoReturn

from mpi4py import MPI

from minitrain.comm.errors import CollectiveMismatch, CollectiveTimeout
from minitrain.comm.watchdog import Status, Watchdog
from minitrain.errors import RunError, UsageError

_SPIN_SECONDS = 0.02
_NAP_SECONDS = 5e-5
_SLOW_SECONDS = 0.25  # From here on a wait is shown to other ranks, and polled at leisure.
_EXIT_GRACE_SECONDS = 4.0


class Job:
    def __init__(self) -> None:
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.ranks_on_machine: int = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size
        self._exit: tuple[int, str] | None = None
        if self.size == 1:
            return
        self._oversubscribed = self.ranks_on_machine > _cores()
        self._watchdog = Watchdog()
        self._farewell = MPI.COMM_WORLD.Dup()
        # An exit handler is not told the exit status, so note it on the way.
        self._plain_exit, sys.exit = sys.exit, self._noting_exit
        sys.excepthook = self._on_exception
        atexit.register(self._on_exit)

    def wait(
        self,
        requests: list[Any],
        call: str,
        absent: Callable[[], list[int]],
        timeout: float,
        transferring: bool,
    ) -> None:
        """Poll rather than block, which allows a deadline, signal handlers, and giving up the core.

        Spinning answers soonest, but takes the core from a rank that has work to do. So spin only briefly,
        and when ranks outnumber cores only while data is moving.
        """
        self._exit = None
        if MPI.Request.Testall(requests):
            return
        in_background = threading.current_thread() is not threading.main_thread()
        spin = 0.0 if in_background or (self._oversubscribed and not transferring) else _SPIN_SECONDS
        start = time.monotonic()
        try:
            while not MPI.Request.Testall(requests):
                waited = time.monotonic() - start
                if waited < spin:
                    os.sched_yield()
                elif waited < _SLOW_SECONDS:
                    time.sleep(_NAP_SECONDS)
                elif waited < timeout:
                    self._watchdog.status = Status(call, absent())
                    time.sleep(_NAP_SECONDS if transferring else 20 * _NAP_SECONDS)
                else:
                    raise self._timeout(call, absent(), timeout)
        finally:
            if self._watchdog.status.call:
                self._watchdog.status = Status()

    def _timeout(self, call: str, absent: list[int], timeout: float) -> CollectiveTimeout:
        self._watchdog.status = Status(call, absent)
        answers = self._watchdog.roll_call(seconds=2.0)
        names = ", ".join(f"rank {rank}" for rank in absent)
        cause = f"{names} never arrived" if absent else "the transfer did not finish"
        lines = [f"{cause}: rank {self.rank} waited {timeout:g} s in {call}."]
        for rank in absent or [rank for rank in range(self.size) if rank != self.rank]:
            if (status := answers.get(rank)) is None:
                lines.append(
                    f"Rank {rank} does not answer: it is suspended, cut off, or stuck in native code."
                )
            else:
                doing = f"waiting in {status.call}" if status.call else "busy"
                lines.append(f"Rank {rank} is {doing}:\n{status.stack.rstrip()}")
        lines.append("If it is only slow, raise --timeout.")
        return CollectiveTimeout("\n".join(lines))

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if isinstance(error, CollectiveMismatch | CollectiveTimeout | UsageError | RunError):
            self._watchdog.fail(f"minitrain: error: {error}", 2 if isinstance(error, UsageError) else 1)
        text = "".join(traceback.format_exception(kind, error, trace)).rstrip()
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        self._watchdog.fail(f"minitrain: rank {self.rank} failed, so the job ends:\n{text}", status)

    def _noting_exit(self, code: object = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            caller = sys._getframe(1)
            status = code if isinstance(code, int) else int(code is not None)
            self._exit = status, f"called sys.exit({code!r}) at {caller.f_code.co_filename}:{caller.f_lineno}"
        self._plain_exit(code)  # type: ignore[arg-type]

    def _on_exit(self) -> None:
        """Wait for the other ranks to end too. End the job if they wait for this one, or if it failed."""
        if MPI.Is_finalized():
            return
        sys.stdout.flush()
        status, how = self._exit or (0, "exited")
        everyone_left = self._farewell.Ibarrier()
        start = checked = time.monotonic()
        suspects: set[int] = set()
        while not everyone_left.Test():
            time.sleep(0.002)
            if time.monotonic() - checked < 0.5:
                continue
            answers = self._watchdog.roll_call(seconds=0.5)
            checked = time.monotonic()
            waiting = {rank for rank, answer in answers.items() if self.rank in answer.absent}
            cause = f"minitrain: error: rank {self.rank} {how} while"
            if stuck := waiting & suspects:  # Seen twice, so no last message was merely on its way.
                rank = min(stuck)
                where = f"{answers[rank].call}:\n{answers[rank].stack.rstrip()}"
                self._watchdog.fail(f"{cause} rank {rank} waits for it in {where}", status % 256 or 1)
            if status and checked - start > _EXIT_GRACE_SECONDS:
                self._watchdog.fail(f"{cause} other ranks were still running", status % 256 or 1)
            suspects = waiting
        self._watchdog.stop()


def _cores() -> int:
    """The cores that this machine's ranks share. The launcher's mask counts, since it may pin each rank."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))
    return os.cpu_count() or 1


@cache
def this_job() -> Job:
    return Job()

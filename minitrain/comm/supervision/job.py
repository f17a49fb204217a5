"""This process as one rank of an MPI job, and how it waits for the others."""

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from mpi4py import MPI

from minitrain.comm.supervision import frames, stalls
from minitrain.comm.supervision.ending import Ending
from minitrain.comm.supervision.errors import CollectiveMismatch, CollectiveTimeout
from minitrain.comm.supervision.mpi_init import LEAST_TIMEOUT, watching_start
from minitrain.comm.supervision.watchdog import Status, Watchdog

_SPIN_SECONDS = 0.02
_NAP_SECONDS = 5e-5
_SLOW_SECONDS = 0.25  # From here on a wait is shown to other ranks, and polled at leisure.
_ASK_SECONDS = 1.0


class Job:
    def __init__(self) -> None:
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.ranks_on_machine = 1
        self._joined = self.size == 1

    def duplicate(self, mpi_comm: Any, timeout: float) -> Any:
        """A private copy of `mpi_comm`. MPI's Dup has no deadline, so first see that every rank has come."""
        timeout = max(timeout, LEAST_TIMEOUT)
        if not self._joined:
            with watching_start(timeout):
                self._join(timeout)
        if mpi_comm.size > 1:
            self._ending.patience = timeout
            members = mpi_comm.group.Translate_ranks(range(mpi_comm.size), MPI.COMM_WORLD.group)
            others = [rank for rank in members if rank != self.rank]
            arrivals = [self._meeting.Irecv(bytearray(), rank) for rank in others]
            greetings = [self._meeting.Isend(b"", rank) for rank in others]

            def absent() -> list[int]:
                return [rank for rank, came in zip(others, arrivals, strict=True) if not came.Get_status()]

            self.wait(arrivals + greetings, "Communicator()", absent, timeout, transferring=False)
        return mpi_comm.Dup()

    def wait(
        self,
        requests: list[Any],
        call: str,
        absent: Callable[[], list[int]],
        timeout: float,
        transferring: bool,
    ) -> None:
        """Poll rather than block, which allows a deadline, signal handlers, and giving up the core.

        Spinning answers soonest, but takes the core from a rank that has work to do. So spin only briefly.
        """
        if self.size == 1:
            MPI.Request.Waitall(requests)
            return
        self._ending.noted = None  # An exit that is followed by a collective was caught.
        if MPI.Request.Testall(requests):
            return
        in_background = threading.current_thread() is not threading.main_thread()
        start = time.monotonic()
        while not MPI.Request.Testall(requests):
            waited = time.monotonic() - start
            if waited >= _SLOW_SECONDS:
                return self._wait_long(requests, call, absent, timeout, transferring)
            if in_background:  # Every look interrupts the main thread's work, so look less as time goes on.
                time.sleep(min(waited / 10, 10 * _NAP_SECONDS))
            elif waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_NAP_SECONDS)

    def all_are_failing(self, seconds: float) -> bool:
        """Whether every other rank calls this too, within `seconds`."""
        if self.size == 1:
            return True
        everyone, deadline = self._meeting.Ibarrier(), time.monotonic() + seconds
        while not everyone.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def fail(self, cause: str, status: int) -> NoReturn:
        """End a job of several ranks, with one message however many of them call this."""
        self._watchdog.fail(cause, status)

    def _join(self, timeout: float) -> None:
        world = MPI.COMM_WORLD
        self.ranks_on_machine = world.Split_type(MPI.COMM_TYPE_SHARED).size
        self._meeting = world.Dup()
        self._watchdog = Watchdog(world.Dup())
        self._ending = Ending(self._watchdog, world.Dup(), timeout)
        self._joined = True

    def _wait_long(
        self,
        requests: list[Any],
        call: str,
        absent: Callable[[], list[int]],
        timeout: float,
        transferring: bool,
    ) -> None:
        """Go on waiting, but let other ranks see it, and look out for a deadlock and the deadline."""
        watchdog, since = self._watchdog, time.monotonic()
        call = f"{call} at {frames.call_site(sys._getframe())}"
        # Between machines, a slow network could make ranks seem to wait for each other.
        blocked = self.ranks_on_machine == self.size and sum(not t.daemon for t in threading.enumerate()) == 1
        blocked = blocked and threading.current_thread() is threading.main_thread()
        waited, looked, asked = _SLOW_SECONDS, since, 0.0
        earlier: stalls.Statuses = {}
        try:
            while not MPI.Request.Testall(requests):
                mine = watchdog.status = Status(call, absent(), since, waited, blocked)
                if waited >= timeout:
                    statuses = watchdog.roll_call(seconds=2.0) | {self.rank: mine}
                    raise stalls.timeout(self.rank, self.size, statuses, timeout, watchdog.threaded)
                if blocked and waited > asked + _ASK_SECONDS:
                    statuses = watchdog.answers | {self.rank: mine} if asked else {}
                    if error := stalls.deadlock(self.rank, earlier, statuses):
                        raise error
                    watchdog.ask()
                    earlier, asked = statuses, waited
                time.sleep(_NAP_SECONDS if transferring else 20 * _NAP_SECONDS)
                # A long gap means that the job was suspended, which is no other rank's fault.
                now = time.monotonic()
                waited, looked = waited + min(now - looked, 1.0), now
        except (CollectiveMismatch, CollectiveTimeout) as error:
            self._ending.gave_up = str(error)
            raise
        finally:
            watchdog.status = Status()


@cache
def this_job() -> Job:
    return Job()

"""A thread on every rank that answers for it while its main thread is busy, stuck or waiting."""

import os
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field
from typing import NoReturn

from mpi4py import MPI

_ASK, _ANSWER, _FAILURE = 1, 2, 3
_POLL_SECONDS = 0.1


@dataclass
class Status:
    call: str = ""  # The call this rank is waiting in, if it has been for a while.
    absent: list[int] = field(default_factory=list)  # The ranks that it is waiting for.
    stack: str = ""


class Watchdog:
    def __init__(self) -> None:
        self.status = Status()
        self._comm = MPI.COMM_WORLD.Dup()
        self._stop = threading.Event()
        self._aborting = threading.Lock()
        self._sends: list[MPI.Request] = []
        self._thread = threading.Thread(target=self._serve, name="minitrain watchdog", daemon=True)
        self._threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        if self._threaded:
            self._thread.start()

    def roll_call(self, seconds: float) -> dict[int, Status]:
        """Ask every other rank what it is doing. A rank that is frozen or gone is missing from the result."""
        others = [rank for rank in range(self._comm.size) if rank != self._comm.rank]
        for rank in others:
            self._send(None, rank, _ASK)
        answers: dict[int, Status] = {}
        deadline = time.monotonic() + seconds
        while len(answers) < len(others) and time.monotonic() < deadline:
            if (answer := self._poll(_ANSWER)) is None:
                time.sleep(0.01)
            elif isinstance(answer[1], Status):
                answers[answer[0]] = answer[1]
        return answers

    def fail(self, cause: str, status: int) -> NoReturn:
        """End the whole job. Rank 0 prints the first cause it hears, so N failing ranks give one message."""
        sys.stdout.flush()
        if self._comm.rank != 0 and self._threaded:
            self._send((cause, status), 0, _FAILURE)
            for _ in range(300):  # If rank 0 does not end the job, do it from here.
                self._comm.Iprobe()  # MPI only makes progress inside its own calls.
                time.sleep(0.01)
        self._abort(cause, status)

    def stop(self) -> None:
        self._stop.set()
        if self._threaded:
            self._thread.join()

    def _serve(self) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            if (failure := self._poll(_FAILURE)) is not None and isinstance(failure[1], tuple):
                self._abort(*failure[1])
            while (question := self._poll(_ASK)) is not None:
                frame = sys._current_frames().get(threading.main_thread().ident or 0)
                frames = traceback.extract_stack(frame) if frame else []
                outside = [f for f in frames if os.path.dirname(f.filename) != os.path.dirname(__file__)]
                stack = "".join(traceback.format_list(outside[-6:]))
                self._send(Status(self.status.call, self.status.absent, stack), question[0], _ANSWER)

    def _abort(self, cause: str, status: int) -> NoReturn:
        with self._aborting:
            print(f"\n{cause}", file=sys.stderr, flush=True)
            time.sleep(0.1)  # Let the launcher forward that before it is told to tear the job down.
            MPI.COMM_WORLD.Abort(status)
        os._exit(status)

    def _send(self, value: object, rank: int, tag: int) -> None:
        self._sends.append(self._comm.isend(value, rank, tag))  # The request keeps the buffer alive.

    def _poll(self, tag: int) -> tuple[int, object] | None:
        envelope = MPI.Status()
        for _ in range(2):  # The first probe may only have moved the message into MPI's queue.
            if (message := self._comm.improbe(MPI.ANY_SOURCE, tag, envelope)) is not None:
                return envelope.source, message.recv()
        return None

"""The ranks' side of `launch`, and the folder through which the call goes out and the results come back."""

import io
import linecache
import marshal
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import psutil

from minitrain.comm.communicator import Communicator
from minitrain.comm.supervision.errors import flush_output
from minitrain.comm.supervision.mpi_init import rank_from_environment
from minitrain.errors import RunError, UsageError
from minitrain.files import write_bytes

# The ranks run this rather than the caller's script, which therefore needs no `__main__` guard.
_PROGRAM = """\
import sys
sys.path[:], sys.argv[:] = {path!a}, {argv!a}
from minitrain.comm.supervision.remote_call import serve
serve({folder!a}, {caller})
"""


class Mailbox:
    """Classes travel to the ranks whole, and come back as their places in `_classes`.

    If they came back whole, cloudpickle would overwrite the caller's methods with the ranks' copies, which
    no longer see the caller's global variables.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._classes: list[type] = []

    def send_call(self, function: Callable[[Communicator], object]) -> Path:
        """Return the program that each rank is to run."""
        classes = self._classes

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: object) -> object:
                if isinstance(value, CodeType):  # cloudpickle would drop the file's name from tracebacks.
                    return marshal.loads, (marshal.dumps(value),)
                reduced = super().reducer_override(value)
                if isinstance(value, type) and reduced is not NotImplemented:
                    classes.append(value)
                return reduced

        # A notebook's cells are in no file, and a traceback should show their lines too.
        cells = {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
        with (self._folder / "call").open("wb") as file:
            pickler = Pickler(file)
            try:
                pickler.dump(function)
            except OSError:
                raise
            except Exception as error:
                raise UsageError(
                    f"the function, or something that it refers to, cannot be sent to the ranks ({error}). "
                    "Make Communicators, Engines, Trainers, open files and locks inside the function"
                ) from error
            pickler.dump((list(classes), cells))
        program = self._folder / "rank.py"
        path = [os.path.abspath(entry) for entry in sys.path]
        program.write_text(
            _PROGRAM.format(path=path, argv=sys.argv, folder=str(self._folder), caller=os.getpid())
        )
        return program

    def receive_call(self) -> Any:
        with (self._folder / "call").open("rb") as file:
            unpickler = pickle.Unpickler(file)
            function = unpickler.load()
            self._classes, cells = unpickler.load()
        linecache.cache.update(cells)
        return function

    def send_result(self, rank: int, result: object) -> None:
        places = {id(kind): place for place, kind in enumerate(self._classes)}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: object) -> int | None:
                return places.get(id(value))

        content = io.BytesIO()
        try:
            Pickler(content).dump(result)
        except Exception as error:
            raise UsageError(
                f"the function's result cannot be sent back ({error}). Return plain values, such as "
                "engine.weights(), rather than a Communicator, an Engine or a Trainer"
            ) from None
        write_bytes(self._folder / f"{rank}.result", content.getbuffer())

    def has_result(self, rank: int) -> bool:
        return (self._folder / f"{rank}.result").exists()

    def result(self, rank: int) -> Any:
        classes = self._classes

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> type:
                return classes[place]

        with (self._folder / f"{rank}.result").open("rb") as file:
            return Unpickler(file).load()

    def send_failure(self, rank: int, error: BaseException) -> None:
        below_serve = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, below_serve)).rstrip()
        kind = UsageError if isinstance(error, UsageError) else RunError
        write_bytes(self._folder / f"{rank}.failure", pickle.dumps(kind(f"rank {rank} failed:\n{text}")))

    def failure(self) -> Exception | None:
        """That of the lowest rank that has failed so far."""
        first = min(self._folder.glob("*.failure"), key=lambda path: int(path.stem), default=None)
        return pickle.loads(first.read_bytes()) if first else None


def serve(folder: str, caller: int) -> None:
    """Be one rank of the job that process `caller` launched."""
    # Whole lines at once, so that ranks do not cut into each other's.
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(
            encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False
        )
    watcher = threading.Thread(target=_end_with, args=(caller,), name="minitrain caller", daemon=True)
    watcher.start()
    mailbox = Mailbox(Path(folder))
    try:
        comm = Communicator()
        mailbox.send_result(comm.rank, mailbox.receive_call()(comm))
    except BaseException as error:
        flush_output()
        mailbox.send_failure(rank_from_environment(), error)
        watcher.join()  # The caller ends the job. Leaving would make MPI and the other ranks complain too.


def _end_with(caller: int) -> None:
    """A caller that is killed, as a notebook's kernel is on a restart, cannot end the job itself."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(caller)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)

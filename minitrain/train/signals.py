"""Turn a signal into a request to stop at the next step boundary."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopped(SystemExit):
    """Raised on every rank once the checkpoint is written. The exit status is 128 plus the signal's number."""


@contextmanager
def noting_signals(note: Callable[[int], None]) -> Iterator[None]:
    """A handler may run in the middle of anything, on one rank only, so all it does is take a note."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) if on_main_thread else ()
    previous = {number: signal.signal(number, lambda received, _: note(received)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

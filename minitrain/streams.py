"""A reader who has left, as with `| head` or `2>&-`, is no reason to lose a run."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

_NO_READER = (errno.EPIPE, errno.EBADF, errno.ECONNRESET)


class ForgivingStream:
    """A text stream that drops what is written once nobody reads it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.reader_left = False

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_READER:
                raise
            self.reader_left = True
            # Send the rest to /dev/null, or Python would complain again when it flushes at exit.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # A stream need not have a descriptor.
                os.dup2(nowhere.fileno(), self._stream.fileno())


def fill_closed_descriptors() -> None:
    """Otherwise the next file or socket becomes descriptor 1 or 2, and C libraries print into it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: SIM115


@contextmanager
def surviving_closed_streams(wrapper: type[ForgivingStream] = ForgivingStream) -> Iterator[ForgivingStream]:
    """In this block printing cannot fail for want of a reader. Yields stdout."""
    fill_closed_descriptors()
    stdout, stderr = wrapper(sys.stdout), wrapper(sys.stderr)
    with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
        try:
            yield stdout
        finally:
            with suppress(OSError, ValueError):  # A full disk is reported by whoever flushes next.
                stdout.flush()

"""How commands print their errors and warnings."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from minitrain.errors import RunError, UsageWarning, explained, printable
from minitrain.streams import ForgivingStream, surviving_closed_streams

# All control characters but the tab and the ends of lines. The progress bar needs the carriage return.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def as_plain_text(text: str) -> str:
    """A message with its control characters spelled out, line by line."""
    return "\n".join(map(printable, text.split("\n")))


class _PlainText:
    """A stream that spells out escape codes, as from a file's name, so that a terminal does not obey them."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(_CONTROL.sub(lambda match: printable(match[0]), text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def command_output() -> Iterator[ForgivingStream]:
    """Every command prints within this block. Yields stdout, which knows whether its reader has left."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot show is no reason to fail.
        sys.stdout.reconfigure(errors="backslashreplace")
    _warn_in_one_line()
    with (
        surviving_closed_streams() as stdout,
        redirect_stdout(cast(TextIO, _PlainText(sys.stdout))),
        redirect_stderr(cast(TextIO, _PlainText(sys.stderr))),
    ):
        yield stdout


def print_failure(error: Exception, *, quiet: bool = False) -> int:
    """Print a failure's one message and return its exit status."""
    if not quiet:
        print(f"minitrain: error: {as_plain_text(str(error))}", file=sys.stderr, flush=True)
    return 1 if isinstance(explained(error) if isinstance(error, OSError) else error, RunError) else 2


def _warn_in_one_line() -> None:
    """On the command line, where minitrain's source raised a warning is of no use."""
    plain = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *where: (
        f"minitrain: warning: {message}\n" if category is UsageWarning else plain(message, category, *where)
    )

"""How commands print their errors and warnings."""

import io
import re
import sys
import warnings
from contextlib import AbstractContextManager

from minitrain.errors import RunError, UsageWarning, explained, printable
from minitrain.streams import ForgivingStream, surviving_closed_streams

# All control characters but the tab and the ends of lines. The progress bar needs the carriage return.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


class _PlainText(ForgivingStream):
    """Also spells out escape codes, as from a file's name, so that a terminal does not obey them."""

    def write(self, text: str) -> int:
        super().write(_CONTROL.sub(lambda match: printable(match[0]), text))
        return len(text)


def command_output() -> AbstractContextManager[ForgivingStream]:
    """Every command prints within this block. Yields stdout, which knows whether its reader has left."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot show is no reason to fail.
        sys.stdout.reconfigure(errors="backslashreplace")
    _warn_in_one_line()
    return surviving_closed_streams(_PlainText)


def message_and_status(error: Exception) -> tuple[str, int]:
    """A failure's one message, with its control characters spelled out, and its exit status."""
    message = "\n".join(map(printable, f"minitrain: error: {error}".split("\n")))
    cause = explained(error) if isinstance(error, OSError) else error
    return message, 1 if isinstance(cause, RunError) else 2


def print_failure(error: Exception) -> int:
    message, status = message_and_status(error)
    print(message, file=sys.stderr, flush=True)
    return status


def _warn_in_one_line() -> None:
    """On the command line, where minitrain's source raised a warning is of no use."""
    plain = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *where: (
        f"minitrain: warning: {message}\n" if category is UsageWarning else plain(message, category, *where)
    )

"""How commands print their errors and warnings."""

import io
import sys
import warnings

from minitrain.errors import RunError, UsageWarning, explained


def report(error: Exception, *, quiet: bool = False) -> int:
    """Print a failure's one message and return its exit status."""
    if not quiet:
        print(f"minitrain: error: {error}", file=sys.stderr, flush=True)
    return 1 if isinstance(explained(error) if isinstance(error, OSError) else error, RunError) else 2


def tolerate_any_text() -> None:
    """A file or class name that the terminal cannot show is no reason to fail."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def warn_in_one_line() -> None:
    """On the command line, where minitrain's source raised a warning is of no use."""
    plain = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *where: (
        f"minitrain: warning: {message}\n" if category is UsageWarning else plain(message, category, *where)
    )

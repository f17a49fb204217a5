"""Failures that deserve one clear message rather than a traceback."""

import errno
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class UsageError(ValueError):
    """Bad flags or bad input. The command line prints the message once and exits with status 2."""


class RunError(RuntimeError):
    """A run cannot go on, and every rank knows. The command line prints it once and exits with status 1."""


class UsageWarning(UserWarning):
    """The run goes on, but probably not as it was meant to."""


def warn(message: str) -> None:
    """Under mpirun, call it on one rank only."""
    warnings.warn(message, UsageWarning, stacklevel=2)


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Put the place, such as a file, in front of any complaint about bad input."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from error


def explained(error: OSError) -> UsageError | RunError:
    """A wrong path is bad input, but a full or failing disk is no fault of the command."""
    is_the_machines = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EPIPE)
    return (RunError if is_the_machines else UsageError)(str(error))


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that a terminal shows them and does not obey them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def import_extra(module: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise UsageError(f"{purpose} needs {package}; install it with: pip install {package}") from error

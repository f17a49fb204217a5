"""Failures that deserve one clear message rather than a traceback."""

import importlib
from types import ModuleType


class UsageError(ValueError):
    """Bad flags or bad input. The command line prints the message once and exits with status 2."""


class RunError(RuntimeError):
    """A run cannot go on, and every rank knows. The command line prints it once and exits with status 1."""


def import_extra(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise UsageError(f"{purpose} needs {package}; install it with: pip install {package}") from error

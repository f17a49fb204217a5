"""Refuse data that cannot fit, before the operating system kills the job without a word."""

from minitrain.errors import UsageError
from minitrain.machine import available_memory


def require_memory(size: int, origin: object) -> None:
    """Check that there is room for an array of `size` bytes, and for the copy made while converting it."""
    available = available_memory()
    if 2 * size > available:
        raise UsageError(
            f"{origin}: too large for memory: reading it takes about {2 * size / 1e9:,.2f} GB "
            f"and {available / 1e9:,.2f} GB is available"
        )

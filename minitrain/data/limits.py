"""Refuse data that cannot fit, before the operating system kills the job without a word."""

from contextlib import suppress
from pathlib import Path

from minitrain.errors import UsageError

MAX_CLASSES = 65_536


def available_memory() -> int:
    """Bytes that this process can still take, inside a container's or a batch job's limit too."""
    import psutil

    limits = [Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        limits += [Path("/sys/fs/cgroup", folder, "memory.max") for folder in (group, *group.parents)]
    available = int(psutil.virtual_memory().available)
    for limit in limits:
        with suppress(OSError, ValueError):  # No such file, or "max".
            available = min(available, int(limit.read_text()) - psutil.Process().memory_info().rss)
    return max(available, 0)


def require_memory(size: int, origin: object) -> None:
    """Check that there is room for an array of `size` bytes, and for the copy made while converting it."""
    available = available_memory()
    if 2 * size > available:
        raise UsageError(
            f"{origin}: too large for memory: reading it takes about {gigabytes(2 * size)} "
            f"and {gigabytes(available)} is available"
        )


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"

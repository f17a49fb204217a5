"""Wait for a process that may hang, print without end, or leave children behind."""

import os
import selectors
import subprocess
import time
from contextlib import suppress
from typing import Any

import psutil

_TAIL_BYTES = 1 << 14
_POLL_SECONDS = 0.25


def watch(process: "subprocess.Popen[Any]", seconds: float) -> tuple[int | None, str]:
    """The exit status, or None if time ran out, and the end of what was written to the process's pipes.

    The clock runs whether or not the pipes close, and every descendant that was seen is ended on return.
    """
    root = psutil.Process(process.pid)
    family, tail = {root}, b""
    looked = time.monotonic()
    deadline = looked + seconds
    with process, selectors.DefaultSelector() as pipes:
        for pipe in filter(None, (process.stdout, process.stderr)):
            pipes.register(pipe, selectors.EVENT_READ)
        try:
            while time.monotonic() < deadline:
                ended = process.poll() is not None
                ready = pipes.select(0 if ended else 0.02)
                for key, _ in ready:
                    if not (chunk := os.read(key.fd, 1 << 16)):
                        pipes.unregister(key.fileobj)
                    tail = (tail + chunk)[-_TAIL_BYTES:]
                if ended and not ready:
                    break
                if time.monotonic() - looked > _POLL_SECONDS:
                    family |= _descendants(root)
                    looked = time.monotonic()
            return process.poll(), tail.decode(errors="replace")
        finally:
            for member in family | _descendants(root):
                with suppress(psutil.Error):
                    member.kill()


def _descendants(root: psutil.Process) -> set[psutil.Process]:
    try:
        return set(root.children(recursive=True))
    except psutil.Error:
        return set()

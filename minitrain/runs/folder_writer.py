"""Make, lock and write a run folder."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from minitrain.errors import RunError, UsageError
from minitrain.files import PARTIAL, to_json, write_text
from minitrain.runs.folder import (
    CHECKPOINT,
    CONFIG,
    EVALUATIONS,
    FINGERPRINTS,
    FORMAT_VERSION,
    METRICS,
    SUMMARY,
    TENSORBOARD,
    TOKENIZER_FOLDER,
    TRACE,
    holds_a_run,
    read_json,
    records_up_to,
)

_LOOK_EVERY_SECONDS = 1.0
_RUN_FILES = (SUMMARY, CHECKPOINT, TRACE, FINGERPRINTS, EVALUATIONS, CONFIG)


def named_folder(name: str | Path) -> Path:
    """An empty name, as from a shell variable that was never set, would otherwise mean the current folder."""
    if isinstance(name, str) and not name.strip():
        raise UsageError("the folder's name is empty; for the current folder, give a dot")
    return Path(name)


def new_folder(label: str) -> Path:
    """A folder under runs/ that did not exist before, even if two jobs start in the same second."""
    stem, number = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}", 1
    Path("runs").mkdir(exist_ok=True)
    while True:
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir()
            return path
        except FileExistsError:
            number += 1


class RunFolder:
    """Holds the folder's lock, which the kernel releases however this process ends.

    Network file systems share only locks on files between machines, so metrics.jsonl is locked as well.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[str, str] = {}  # Further files that config.json refers to: their text, by path.
        self._logs: dict[str, IO[str]] = {}
        self._locks: list[int] = []
        self._looked = time.monotonic()
        self._has_old_run = False
        self._next_config: dict[str, Any] = {}
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is a file, so it cannot be the run folder")
        path.mkdir(parents=True, exist_ok=True)
        self._lock(path, os.O_RDONLY)
        if (path / METRICS).exists():
            self._lock(path / METRICS, os.O_RDWR)

    def start(self, overwrite: bool) -> None:
        """An old run stays until the new one first writes, so one that cannot take a step destroys nothing."""
        if not overwrite and any(path.name != CONFIG + PARTIAL for path in self.path.iterdir()):
            raise UsageError(f"{self.path} is not empty; use --resume to go on with it, or --overwrite")
        self._has_old_run = holds_a_run(self.path)
        for name in () if self._has_old_run else (*_RUN_FILES, METRICS, TENSORBOARD):
            if (path := self.path / name).is_dir() or (path.exists() and path.stat().st_size):
                raise UsageError(
                    f"{self.path} is no run folder, and a run would replace its {name}. --overwrite replaces "
                    "only a run; choose another folder"
                )
        if not self._has_old_run:
            self._clear()

    def open_logs(self, config: dict[str, Any], step: int) -> list[dict[str, Any]]:
        """Forget what was logged after `step`, since it will be done again. Returns the evaluations kept."""
        if self._has_old_run:
            self._next_config = config
            return []
        recorded = [FINGERPRINTS] if (self.path / FINGERPRINTS).exists() else []
        kept = {name: records_up_to(self.path / name, step) for name in (METRICS, EVALUATIONS, *recorded)}
        if [record["step"] for record in kept[METRICS][0]] != list(range(1, step + 1)):
            raise UsageError(
                f"{self.path / METRICS} does not hold steps 1 to {step}, where the checkpoint is"
            )
        for name, content in self.files.items():
            with self.writing(name):
                (self.path / name).parent.mkdir(exist_ok=True)
                write_text(self.path / name, content)
        self.write(CONFIG, {"format_version": FORMAT_VERSION} | config)
        (self.path / SUMMARY).unlink(missing_ok=True)
        for name, (_, text) in kept.items():
            with self.writing(name):
                log = self._log(name)
                log.truncate(len(text))
                if text and not text.endswith(b"\n"):
                    log.write("\n")
        if len(self._locks) == 1:
            self._lock(self.path / METRICS, os.O_RDWR)
        return kept[EVALUATIONS][0]

    def append(self, name: str, record: dict[str, Any]) -> None:
        with self.writing(name):
            self._log(name).write(to_json(record))

    def sync_logs(self) -> None:
        """A checkpoint must never be ahead of the logs, nor go into another run's folder."""
        self._require_same_folder()
        for name in (METRICS, EVALUATIONS):
            with self.writing(name):
                os.fsync(self._logs[name].fileno())

    def write(self, name: str, value: dict[str, Any]) -> None:
        self._require_same_folder()
        with self.writing(name):
            write_text(self.path / name, to_json(value, indent=None if name == TRACE else 2))

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        """Every write to the file or subfolder `name` happens in this block."""
        try:
            if self._has_old_run or time.monotonic() > self._looked + _LOOK_EVERY_SECONDS:
                self._require_same_folder()
            if self._has_old_run:
                self._has_old_run = False
                self._clear()
                self.open_logs(self._next_config, step=0)
            yield
        except OSError as error:
            raise RunError(f"could not write {self.path / name}: {error.strerror or error}") from error

    def close(self) -> None:
        for log in self._logs.values():
            with suppress(OSError):  # Lines are written at once, so a failure here was reported already.
                log.close()
        while self._locks:
            os.close(self._locks.pop())

    def _log(self, name: str) -> IO[str]:
        if name not in self._logs:
            self._logs[name] = (self.path / name).open("a", encoding="utf-8", buffering=1)
        return self._logs[name]

    def _lock(self, path: Path, mode: int) -> None:
        try:
            self._locks.append(os.open(path, mode))
            with suppress(OSError):  # Some file systems cannot lock; training there beats refusing to.
                try:
                    fcntl.flock(self._locks[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UsageError(f"another job is using {self.path}") from None
        except (OSError, UsageError):
            self.close()
            raise

    def _clear(self) -> None:
        """Removes the files of a run, and nothing else that the folder holds."""
        with suppress(UsageError):
            if read_json(self.path / CONFIG).get("tokenizer") == {"published": TOKENIZER_FOLDER}:
                shutil.rmtree(self.path / TOKENIZER_FOLDER, ignore_errors=True)
        shutil.rmtree(self.path / TENSORBOARD, ignore_errors=True)
        if (self.path / METRICS).exists():
            os.truncate(self.path / METRICS, 0)  # A new file would not have the lock.
        # The config is last, since it marks the rest as ours.
        for name in (CHECKPOINT + PARTIAL, *_RUN_FILES):
            (self.path / name).unlink(missing_ok=True)

    def _require_same_folder(self) -> None:
        """A lock does not stop `rm -r`, and another job may have a new folder of the same name by now."""
        self._looked = time.monotonic()
        for path, descriptor in zip((self.path, self.path / METRICS), self._locks, strict=False):
            with suppress(FileNotFoundError, NotADirectoryError):
                if os.path.samestat(path.stat(), os.fstat(descriptor)):
                    continue
            raise RunError(
                f"{path} was deleted, moved or replaced while this job was using it, so the job ends. "
                "Nothing was written to what is there now"
            )

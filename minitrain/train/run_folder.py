"""The run folder's text files. docs/run-folder.md describes them."""

import fcntl
import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from minitrain.errors import RunError, UsageError
from minitrain.train.files import PARTIAL, to_json, write_text

FORMAT_VERSION = 1
CONFIG, SUMMARY, CHECKPOINT, TRACE = "config.json", "summary.json", "checkpoint.h5", "trace.json"
METRICS, EVALUATIONS, TENSORBOARD = "metrics.jsonl", "evaluations.jsonl", "tensorboard"


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UsageError(f"there is no {path.name} in {path.parent}; is that a run folder?") from error
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    if not isinstance(value, dict):
        raise UsageError(f"{path} is damaged: it holds no JSON object")
    return value


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    version = config.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UsageError(
            f"{folder} has format version {version}: it was written by a newer minitrain, so upgrade"
        )
    return config


def read_records(path: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl or evaluations.jsonl. A last line that a kill cut short is left out."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n") if path.exists() else []
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
        elif line.strip() and number < len(lines):
            raise UsageError(f"{path} is damaged at line {number}")
    return records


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
    """Holds the folder's lock, which the kernel releases however this process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._logs: dict[str, IO[str]] = {}
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is a file, so it cannot be the run folder")
        path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise UsageError(f"another job is using {path}") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder; training there beats refusing to.

    def start(self, overwrite: bool) -> None:
        """Overwriting removes the files of a run, and nothing else that the folder holds."""
        if any(self.path.iterdir()) and not overwrite:
            raise UsageError(f"{self.path} is not empty; use --resume to go on with it, or --overwrite")
        for name in (CONFIG, SUMMARY, CHECKPOINT, CHECKPOINT + PARTIAL, TRACE, METRICS, EVALUATIONS):
            (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(self.path / TENSORBOARD, ignore_errors=True)

    def open_logs(self, config: dict[str, Any], step: int) -> list[dict[str, Any]]:
        """Forget what was logged after `step`, since it will be done again. Returns the evaluations kept."""
        kept = {
            name: [record for record in read_records(self.path / name) if record["step"] <= step]
            for name in (METRICS, EVALUATIONS)
        }
        if [record["step"] for record in kept[METRICS]] != list(range(1, step + 1)):
            raise UsageError(
                f"{self.path / METRICS} does not hold steps 1 to {step}, where the checkpoint is"
            )
        self.write(CONFIG, {"format_version": FORMAT_VERSION} | config)
        (self.path / SUMMARY).unlink(missing_ok=True)
        for name, records in kept.items():
            write_text(self.path / name, "".join(to_json(record) for record in records))
            self._logs[name] = (self.path / name).open("a", encoding="utf-8", buffering=1)
        return kept[EVALUATIONS]

    def append(self, name: str, record: dict[str, Any]) -> None:
        try:
            self._logs[name].write(to_json(record))
        except OSError as error:
            raise RunError(f"could not write {self.path / name}: {error}") from error

    def sync_logs(self) -> None:
        """A checkpoint must never be ahead of the logs."""
        for log in self._logs.values():
            os.fsync(log.fileno())

    def write(self, name: str, value: dict[str, Any]) -> None:
        write_text(self.path / name, to_json(value, indent=None if name == TRACE else 2))

    def close(self) -> None:
        os.close(self._lock)
        for log in self._logs.values():
            with suppress(OSError):  # Lines are written at once, so a failure here was reported already.
                log.close()

"""The names of a run folder's files, and readers for its text. docs/run-folder.md describes them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from minitrain.errors import UsageError

FORMAT_VERSION = 1
CONFIG, SUMMARY, CHECKPOINT, TRACE = "config.json", "summary.json", "checkpoint.h5", "trace.json"
METRICS, EVALUATIONS, TENSORBOARD = "metrics.jsonl", "evaluations.jsonl", "tensorboard"
TOKENIZER_FOLDER, FINGERPRINTS = "tokenizer", "fingerprints.jsonl"

_Line = tuple[bytes, dict[str, Any] | None]  # Its text, and the record that it holds, if any.


def checkpoint_path(path: str | Path) -> Path:
    """The file itself, or the one in a run folder."""
    return Path(path, CHECKPOINT) if Path(path).is_dir() else Path(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json_object(path.read_bytes(), str(path))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UsageError(f"there is no {path.name} in {path.parent}; is that a run folder?") from error


def json_object(content: str | bytes, name: str) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except ValueError as error:
        raise UsageError(f"{name} is damaged: {error}") from error
    if not isinstance(value, dict):
        raise UsageError(f"{name} is damaged: it holds no JSON object")
    return value


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    version = config.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int):
        raise UsageError(
            f"{folder / CONFIG} is damaged: its format_version is {version!r}, not a whole number"
        )
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{folder} has format version {version}: it was written by a newer minitrain, so upgrade"
        )
    if config.get("tokenizer") == {"published": TOKENIZER_FOLDER}:  # The run's own copy, wherever it is now.
        config["tokenizer"] = {"published": str(folder.absolute() / TOKENIZER_FOLDER)}
    return config


def holds_a_run(folder: Path) -> bool:
    """Many programs have a config.json, so its presence alone does not tell."""
    with suppress(UsageError, OSError):
        return read_json(folder / CONFIG).keys() >= {"format_version", "stage", "batch_size"}
    return False


def read_records(path: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl or evaluations.jsonl. A last line that a kill cut short is left out."""
    lines = _lines(path)
    if lines and lines[-1][1] is None and not lines[-1][0].endswith(b"\n"):
        lines.pop()
    return _records(path, lines)


def records_up_to(path: Path, step: int) -> tuple[list[dict[str, Any]], bytes]:
    """A log's records up to `step`, and their text. What follows may be anything, as after a power cut."""
    lines = _lines(path)
    while lines and ((last := lines[-1][1]) is None or last["step"] > step):
        lines.pop()
    return _records(path, lines), b"".join(line for line, _ in lines)


def _records(path: Path, lines: list[_Line]) -> list[dict[str, Any]]:
    for number, (line, record) in enumerate(lines, start=1):
        if record is None and line.strip():
            raise UsageError(f"{path} is damaged at line {number}")
    return [record for _, record in lines if record is not None]


def _lines(path: Path) -> list[_Line]:
    def parse(line: bytes) -> dict[str, Any] | None:
        with suppress(ValueError):
            record = json.loads(line.decode("utf-8-sig", errors="replace"))
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                return record
        return None

    return [(line, parse(line)) for line in path.read_bytes().splitlines(True)] if path.exists() else []

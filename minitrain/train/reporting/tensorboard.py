"""--tensorboard: the logs' numbers again, as events."""

import time
from contextlib import suppress
from typing import Any

from minitrain.runs.folder import TENSORBOARD
from minitrain.runs.folder_writer import RunFolder
from minitrain.train.callbacks import Callback, Record, Training

_FLUSH_SECONDS = 5.0


class TensorBoard(Callback):
    """Writes on the training thread. tensorboardX's SummaryWriter has a thread of its own, which dies of a
    full disk and leaves the run waiting at its queue for ever.
    """

    def __init__(self, folder: RunFolder, first_step: int) -> None:
        self._folder = folder
        self._first_step = first_step
        self._writer: Any = None
        self._flushed = time.monotonic()

    def after_step(self, trainer: Training, record: Record) -> None:
        self._write("train", record)

    def after_evaluation(self, trainer: Training, record: Record) -> None:
        if trainer.test_examples.count:
            self._write("test", record)
        self._flush()  # A run ends with an evaluation.

    def close(self) -> None:
        with suppress(OSError):  # A run that finishes has flushed, and any other has its own cause to report.
            if self._writer is not None:
                self._writer.close()

    def _write(self, prefix: str, record: Record) -> None:
        from tensorboardX.summary import scalar

        with self._folder.writing(TENSORBOARD):
            if self._writer is None:
                self._open()
            for name, value in record.items():
                if isinstance(value, float):
                    self._add(record["step"], summary=scalar(f"{prefix}/{name}", value))
        if time.monotonic() > self._flushed + _FLUSH_SECONDS:
            self._flush()

    def _flush(self) -> None:
        if self._writer is not None:
            with self._folder.writing(TENSORBOARD):
                self._writer.flush()
        self._flushed = time.monotonic()

    def _open(self) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        folder = self._folder.path.absolute() / TENSORBOARD
        folder.mkdir(exist_ok=True)
        # Files begun in one second would share a name.
        self._writer = EventsWriter(str(folder / "events"), f".{self._first_step - 1:012}")
        # This purges the steps that will be taken again. TensorBoard ignores a run's first purge.
        self._add(self._first_step, session_log={"status": "START"})

    def _add(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))

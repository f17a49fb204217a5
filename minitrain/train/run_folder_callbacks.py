"""The callbacks that write the run folder's logs."""

from minitrain.recording.entries import as_line
from minitrain.recording.recorder import Recorder
from minitrain.runs.folder import EVALUATIONS, FINGERPRINTS, METRICS
from minitrain.runs.folder_writer import RunFolder
from minitrain.train.callbacks import Callback, Record, Training


class Logs(Callback):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def after_step(self, trainer: Training, record: Record) -> None:
        self._folder.append(METRICS, record)

    def after_evaluation(self, trainer: Training, record: Record) -> None:
        self._folder.append(EVALUATIONS, record)


class RecordSteps(Callback):
    """`--record S`: keep the fingerprints of a job's first S steps.

    The Recorder is in place only during a step, so evaluations and checkpoints do not meet it.
    """

    def __init__(self, trainer: Training, folder: RunFolder | None) -> None:
        self._recorder, self._folder = Recorder(trainer.engine), folder
        self._last_step = trainer.engine.position.step + trainer.settings.record

    def before_step(self, trainer: Training) -> None:
        if trainer.engine.position.step < self._last_step:
            self._recorder.start()

    def after_step(self, trainer: Training, record: Record) -> None:
        if record["step"] <= self._last_step:
            recording = self._recorder.stop()
            if self._folder:
                self._folder.append(FINGERPRINTS, as_line(record["step"], recording))

    def close(self) -> None:
        self._recorder.abandon()

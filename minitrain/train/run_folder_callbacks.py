"""The callbacks that keep the run folder: its logs, and its checkpoint."""

from pathlib import Path

from minitrain.runs.folder import EVALUATIONS, METRICS
from minitrain.runs.folder_writer import RunFolder
from minitrain.train.callbacks import Callback, Record, Training


class Logs(Callback):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def after_step(self, trainer: Training, record: Record) -> None:
        self._folder.append(METRICS, record)

    def after_evaluation(self, trainer: Training, record: Record) -> None:
        self._folder.append(EVALUATIONS, record)


class Checkpoints(Callback):
    """Saving comes before evaluating, which may take longer than a scheduler allows after its signal."""

    def __init__(self, path: Path, folder: RunFolder | None, saved_step: int | None) -> None:
        self._path = path
        self._folder = folder
        self._saved_step = saved_step

    def after_step(self, trainer: Training, record: Record) -> None:
        periods = trainer.steps_per_epoch, trainer.settings.evaluate_every, trainer.settings.checkpoint_every
        if trainer.agreed_signal or any(period and record["step"] % period == 0 for period in periods):
            self.save(trainer)

    def save(self, trainer: Training, *, again: bool = False) -> None:
        if again or self._saved_step != trainer.engine.position.step:
            if self._folder:
                self._folder.sync_logs()
            trainer.save(self._path)
            self._saved_step = trainer.engine.position.step

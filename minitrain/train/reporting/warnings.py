"""Warnings about a run that does what was asked, which is probably not what was meant."""

from minitrain.errors import warn
from minitrain.train import from_settings
from minitrain.train.callbacks import Callback, Record, Training


class Warnings(Callback):
    """Only rank 0 has one."""

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step

    def on_start(self, trainer: Training) -> None:
        settings, length = trainer.settings, trainer.total_steps
        ends = settings.schedule in from_settings.ENDING_SCHEDULES
        if (settings.warmup_steps or 0) >= length > 0:
            warn(
                f"the run of {length} steps ends within its {settings.warmup_steps} --warmup-steps, below --lr"
            )
        if ends and self._last_step > length:
            rate = from_settings.learning_rate(settings, self._last_step - 1, length)
            warn(
                f"the {settings.schedule} schedule ends at step {length}, so the {self._last_step - length} "
                f"steps after it have a rate of {rate:.3g}. --steps only says where to stop; "
                f"--train-steps {self._last_step} makes the schedule that long"
            )

    def on_end(self, trainer: Training, summary: Record) -> None:
        if summary["steps"] and summary["skipped_steps"] == summary["steps"]:
            warn(f"no step has updated the weights yet: all {summary['steps']} were skipped")

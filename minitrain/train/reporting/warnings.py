"""Warnings about a run that goes on, or ends with status 0, but is probably not what was meant."""

import math

from minitrain.errors import warn
from minitrain.train import from_settings
from minitrain.train.callbacks import Callback, Record, Training


class Warnings(Callback):
    """Only rank 0 has one."""

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step

    def on_start(self, trainer: Training) -> None:
        settings, length = trainer.settings, trainer.total_steps
        ends = settings.schedule in from_settings.ENDING_SCHEDULES and "schedule" not in trainer.about.get(
            "own", ()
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
            scale = trainer.engine.loss_scale
            advice = (
                f"a --loss-scale below {scale.value:.3g}" if scale and scale.value > 1 else "a lower --lr"
            )
            warn(
                f"no step updated the weights: all {summary['steps']} were skipped, since the loss or its "
                f"gradient was not finite. Try {advice}, or a wider --precision"
            )
        elif summary["test_examples"] and not math.isfinite(summary["test_loss"]):
            warn("the last test loss is not finite: the run has diverged, or the test set has such values")

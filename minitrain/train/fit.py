"""A whole run: open the folder, take the steps, save, evaluate, and sum up. Callbacks do the rest."""

import shlex
import signal
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, cast

import numpy as np

from minitrain.comm.shared_errors import on_first_rank
from minitrain.comm.supervision.signals import Stopped, noting_signals
from minitrain.errors import UsageError, import_extra
from minitrain.runs import resume
from minitrain.runs.folder import CHECKPOINT, SUMMARY, TRACE, read_config
from minitrain.runs.folder_writer import RunFolder, named_folder, new_folder
from minitrain.streams import surviving_closed_streams
from minitrain.train import batch_statistics, guards, memory_check, same_run
from minitrain.train.callbacks import Callback, Record, Training
from minitrain.train.init_from import with_own_tokenizer
from minitrain.train.reporting import records, tensorboard
from minitrain.train.reporting.display import Display
from minitrain.train.reporting.measurements import Measurements
from minitrain.train.run_folder_callbacks import Logs, RecordSteps
from minitrain.train.settings import Settings


class Fit:
    """Every rank runs this; rank 0 alone has the folder and the display."""

    def __init__(self, trainer: Training, out: str | Path | None, *, overwrite: bool, resume: bool) -> None:
        if resume and out is None:
            raise UsageError("resuming needs the run's folder")
        if trainer.engine.position.step:
            raise UsageError("this Trainer has trained already; make a new one, and resume its run folder")
        if not resume:
            trainer.engine.require_weights()  # Before the folder is touched.
        self.trainer, self.comm = trainer, trainer.engine.bookkeeping
        self.out = None if out is None else named_folder(out)
        self.overwrite, self.resume = overwrite, resume
        self.last_step = trainer.total_steps if self.settings.steps is None else self.settings.steps
        if self.settings.steps != 0:
            guards.require_a_batch(self.settings, trainer.train_examples.count)
        self.loads_before = trainer.engine.loads
        self.user_callbacks = list(trainer.callbacks)
        self.folder: RunFolder | None = None
        self.display: Display | None = None
        self.evaluations: list[Record] = []
        self.evaluated_step: int | None = None

    @property
    def settings(self) -> Settings:
        return self.trainer.settings

    @property
    def step(self) -> int:
        return self.trainer.engine.position.step

    def run(self) -> dict[str, Any]:
        trainer = self.trainer
        trainer.signal, trainer.stop_requested = 0, False
        with surviving_closed_streams(), ExitStack() as stack, memory_check.explaining_memory_errors():
            stack.callback(setattr, trainer, "callbacks", self.user_callbacks)
            stack.enter_context(noting_signals(lambda number: setattr(trainer, "signal", number)))
            trainer.fingerprints()
            if self.resume:
                self._keep_defaults()
            with self.comm.without_deadline():
                self.activations = memory_check.require_memory(trainer) if self.last_step else None
                self.path = on_first_rank(self.comm, lambda: self._open_folder(stack))
            if self.resume:
                self._restore()
                if summary := self._finished_before():
                    return guards.require_target(trainer, summary)
            self._start(stack)
            self._take_steps()
            return guards.require_target(trainer, self._finish())

    def _keep_defaults(self) -> None:
        """A default that depends on the job stays as the run's first job chose it."""
        config = on_first_rank(self.comm, lambda: read_config(cast(Path, self.out)))
        if batch_statistics.has_batch_statistics(self.trainer.model):  # Earlier versions did not store it.
            config["micro_batch_size"] = Settings.from_config(config).micro_batch_on(config.get("ranks", 1))
        self.trainer.keep_defaults_of(config)

    def _open_folder(self, stack: ExitStack) -> Path:
        if self.settings.tensorboard:
            import_extra("tensorboardX", "--tensorboard")
        self.display = stack.enter_context(closing(Display(self.last_step)))
        label = f"{self.settings.recipe or 'model'}-{self.settings.stage}"
        path = new_folder(label) if self.out is None else self.out
        self.folder = stack.enter_context(closing(RunFolder(path)))
        if not self.resume:
            guards.require_source_elsewhere(self.settings, path)
            self.folder.start(self.overwrite)
        return path

    def _restore(self) -> None:
        """Put the Trainer where the folder's checkpoint is. Nothing on disk changes."""
        config = on_first_rank(self.comm, lambda: read_config(self.path))
        same_run.require_same_settings(self.trainer, config, self.path)
        rule = self.trainer.engine.optimizer.describe()
        resume.require_same_optimizer(config.get("optimizer_details"), rule, self.path)
        if not same_run.has_same_data(self.trainer, config):
            raise UsageError(
                f"the data has changed since the run in {self.path} began: its fingerprint differs"
            )
        if not on_first_rank(self.comm, lambda: resume.stopped_before_first_checkpoint(self.path, config)):
            self.trainer.load(self.path / CHECKPOINT, self.last_step)

    def _finished_before(self) -> dict[str, Any] | None:
        """With no step left to take, the summary that measured real steps is kept, like the rest."""
        if self.step < self.last_step:
            return None
        weights = self.trainer.engine.weights_sha256()
        summary = on_first_rank(
            self.comm, lambda: resume.finished_summary(self.path, self.last_step, weights)
        )
        if summary:
            record = self._evaluation()
            if self.display:
                self.display.say(f"The run has already finished, at step {self.last_step}")
                self.display.after_evaluation(self.trainer, record)
                self.display.say(f"Weights SHA-256: {weights}\nRun folder: {self.path}")
        return summary

    def _start(self, stack: ExitStack) -> None:
        trainer, config = self.trainer, records.config_of(self.trainer)
        self.evaluations = on_first_rank(self.comm, lambda: self._open_logs(config))
        self.may_be_stopped = any(self.comm.all_gather_objects(bool(self.user_callbacks)))
        self.measurements = Measurements(trainer, self.last_step, self.activations)
        self.saved_step = self.step or None
        on_rank_0: list[Callback] = []
        if self.folder and self.display:
            self.display.start(trainer, config, self.measurements)
            if self.resume:
                self.display.say(f"Resuming from step {self.step}")
            guards.warn_of_schedule(self.settings, trainer.total_steps, self.last_step)
            on_rank_0 = [Logs(self.folder), self.display]
            if self.settings.tensorboard:
                board = tensorboard.TensorBoard(self.folder, self.step + 1)
                on_rank_0.append(stack.enter_context(closing(board)))
        trainer.callbacks = [self.measurements, *on_rank_0, *self.user_callbacks]
        if self.settings.record:
            trainer.callbacks.insert(0, stack.enter_context(closing(RecordSteps(trainer, self.folder))))
        for callback in trainer.callbacks:
            callback.on_start(trainer)

    def _open_logs(self, config: dict[str, Any]) -> list[Record]:
        assert self.folder
        config, self.folder.files = with_own_tokenizer(config)
        return self.folder.open_logs(config, self.step)

    def _take_steps(self) -> None:
        trainer = self.trainer
        every = self.settings.evaluate_every or trainer.steps_per_epoch
        periods = trainer.steps_per_epoch, every, self.settings.checkpoint_every
        if self.step and self.step % every == 0:  # The earlier job may have ended before it got to this.
            self._evaluate()
        while self.step < self.last_step and not self._is_asked_to_stop():
            trainer.step()
            # Saving comes before evaluating, which may take longer than a scheduler allows after its signal.
            if trainer.agreed_signal or any(period and self.step % period == 0 for period in periods):
                self._save()
            if trainer.agreed_signal and self.step < self.last_step:
                self._interrupt(signal.Signals(trainer.agreed_signal))
            if self.step % every == 0:
                self._evaluate()

    def _is_asked_to_stop(self) -> bool:
        """Only users' callbacks ask, so a run without any does not pay for the collective."""
        asked = np.array([self.trainer.stop_requested], np.int8)
        return bool(self.may_be_stopped and self.comm.all_reduce(asked, op="max")[0])

    def _save(self, *, again: bool = False) -> None:
        if again or self.saved_step != self.step:
            if self.folder:
                self.folder.sync_logs()
            self.trainer.save(self.path / CHECKPOINT)
            self.saved_step = self.step

    def _evaluate(self) -> None:
        self.evaluated_step, record = self.step, self._evaluation()
        if not self.evaluations or self.evaluations[-1]["step"] != self.step:
            self.evaluations.append(record)
            for callback in self.trainer.callbacks:
                callback.after_evaluation(self.trainer, record)
        elif self.display:  # A resumed run has logged it already.
            self.display.after_evaluation(self.trainer, record)

    def _evaluation(self) -> Record:
        trainer = self.trainer
        epoch = -(-self.step // max(trainer.steps_per_epoch, 1))
        record: Record = {"step": self.step, "epoch": epoch, **trainer.evaluate()}
        if self.settings.ema:
            with trainer.engine.averaged_weights():
                record |= {f"ema_{name}": value for name, value in trainer.evaluate().items()}
        return record

    def _interrupt(self, received: signal.Signals) -> None:
        if self.display:
            self.display.close()
            steps = "" if self.settings.steps is None else f" --steps {self.last_step}"  # Not inherited.
            self.display.say(
                f"Stopped by {received.name} after step {self.step}. "
                f"Go on with --resume {shlex.quote(str(self.path))}{steps}"
            )
        self.comm.barrier()
        raise Stopped(128 + received)

    def _finish(self) -> dict[str, Any]:
        self._save()
        if self.evaluated_step != self.step:
            self._evaluate()
        if self.trainer.engine.loads != self.loads_before:  # Say, a callback has put the best weights back.
            self._save(again=True)
            self.evaluations.append(self._evaluation())
        guards.require_convergence(self.trainer, self.evaluations[-1])
        summary = records.summary_of(self.trainer, self.evaluations, self.measurements)
        trace = self.measurements.trace() if self.settings.trace else None

        def write() -> dict[str, Any]:
            assert self.folder
            if trace:
                self.folder.write(TRACE, trace)
            self.folder.write(SUMMARY, summary)
            return summary

        summary = on_first_rank(self.comm, write)
        for callback in self.trainer.callbacks:
            callback.on_end(self.trainer, summary)
        if self.display:
            self.display.say(f"Run folder: {self.path}")
        return summary

"""What the user sees of a run: results on stdout, progress on stderr."""

import math
import sys
from dataclasses import fields
from typing import Any

from minitrain.comm.supervision.mpi_init import under_mpirun
from minitrain.errors import printable, warn
from minitrain.train.callbacks import Callback, Record, Training
from minitrain.train.reporting.measurements import Measurements
from minitrain.train.reporting.mesh_summary import (
    expert_range,
    layer_range,
    mesh_label,
    replicated_names,
    token_ranges,
)
from minitrain.train.reporting.summary_table import cost_table, remarks


class Display(Callback):
    """Only rank 0 has one."""

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step
        self._bar: Any = None

    def start(self, trainer: Training, config: dict[str, Any], measurements: Measurements) -> None:
        from tqdm import tqdm

        self._measurements = measurements
        settings, ranks, step = trainer.settings, config["ranks"], trainer.engine.position.step
        length = "train_steps" if settings.train_steps else "epochs"
        always = ("optimizer", "lr", "schedule", "precision", "batch_size", length, "seed")
        if "optimizer" in config.get("own", ()):
            config = config | {"optimizer": trainer.engine.optimizer}
        changed = [f.name for f in fields(settings) if getattr(settings, f.name) != f.default]
        shown = [
            name for name in dict.fromkeys([*always, *changed]) if name not in ("stage", "recipe", "data")
        ]
        units = f" in {config['units']} unit{'s' * (config['units'] > 1)}" if settings.pp_size == 1 else ""
        self.say(
            f"minitrain {settings.stage} on {ranks} rank{'s' * (ranks > 1)}: {settings.recipe or 'a model'} with "
            f"{config['parameters']:,} parameters{units}"
        )
        if config["mesh"]["data"] < ranks or "experts" in config["mesh"]:
            self._show_placement(config)
        if "data_description" in config:
            self.say(f"Data: {config['data_description']}")
        self.say("Settings: " + ", ".join(f"{name} {config[name]}" for name in shown))
        # Under mpirun stderr is a pipe even when somebody is watching, so isatty cannot decide alone.
        if sys.stderr.isatty() or under_mpirun():
            self._bar = tqdm(
                initial=step, total=self._last_step, unit="step", mininterval=0.5, ncols=80, leave=False
            )

    def after_step(self, trainer: Training, record: Record) -> None:
        skipped = record["step"] - trainer.engine.position.updates
        if self._bar is not None:
            note = f"loss {record['loss']:.3f}" + (f", {skipped} skipped" if skipped else "")
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update()
        if trainer.settings.log_every and record["step"] % trainer.settings.log_every == 0:
            self.say(
                f"Epoch {record['epoch']}  Step {record['step']}  Loss: {record['loss']:.4f}"
                f"{_metrics('Train', trainer, record)}  {self._measurements.samples_per_second:,.0f} samples/s"
                + (f"  Skipped: {skipped}" if skipped else "")
            )

    def after_evaluation(self, trainer: Training, record: Record) -> None:
        if trainer.test_examples.count:
            averaged = f"  With the EMA: {record['ema_accuracy']:.4f}" if "ema_accuracy" in record else ""
            self.say(
                f"Epoch {record['epoch']}  Step {record['step']}  Test Loss: {record['loss']:.4f}"
                f"{_metrics('Test', trainer, record)}{averaged}"
            )

    def on_end(self, trainer: Training, summary: Record) -> None:
        self.close()
        self.say("\n".join(["", cost_table(summary), *remarks(summary, trainer.settings)]))
        if summary["samples_per_second"]:
            self.say(f"\nThroughput: {summary['samples_per_second']:,.0f} samples/s")
        self.say(f"Weights SHA-256: {summary['weights_sha256']}")
        if summary["steps"] and summary["skipped_steps"] == summary["steps"]:
            warn(f"no step has updated the weights yet: all {summary['steps']} were skipped")

    def say(self, line: str) -> None:
        if self._bar is not None:
            self._bar.clear()
        print(*map(printable, line.split("\n")), sep="\n", flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _show_placement(self, config: dict[str, Any]) -> None:
        mesh, placement, window = config["mesh"], config["placement"], config["context"]
        self.say(f"Mesh: {mesh_label(mesh)}")
        for number, stage in enumerate(placement["stages"]):
            holder = f"Pipeline stage {number}" if mesh["pipeline"] > 1 else "All layers"
            holder += f", on pipeline rank {stage['rank']}" * (len(placement["stages"]) > mesh["pipeline"])
            self.say(
                f"  {holder}: {layer_range(stage['layers'])}, {stage['parameters']:,} parameters per rank before ZeRO"
                + " and expert parallelism" * ("experts" in mesh)
            )
        for rank in range(mesh.get("context", 0)):
            self.say(f"  Context rank {rank}: {token_ranges(rank, mesh['context'], window)} of each window")
        for rank in range(mesh.get("experts", 0)):
            self.say(f"  Expert rank {rank}: {expert_range(rank, mesh['experts'], config['experts'])}")
        if mesh["tensor"] > 1:
            self.say(f"  Replicated, not split: {replicated_names(placement)}")


def _metrics(prefix: str, trainer: Training, record: Record) -> str:
    """Accuracy is left out where the targets are no labels."""
    shown = [name for name in trainer.metrics if name != "accuracy" or not math.isnan(record[name])]
    return "".join(
        f"  {prefix} {'Acc' if name == 'accuracy' else name}: {record[name]:.4f}" for name in shown
    )

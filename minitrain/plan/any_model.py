"""A step's cost for a model of which only the size is known: the ZeRO paper's formulas, as they stand."""

from dataclasses import dataclass

from minitrain.meter import formulas
from minitrain.plan.rows import Row, memory_row
from minitrain.plan.speeds import Speeds, busiest_examples
from minitrain.train.from_settings import make_optimizer, rounds
from minitrain.train.settings import Settings


@dataclass(frozen=True)
class AnyModel:
    parameters: int
    units: int | None = None  # Into how many equal units it is cut, if that is known.

    def row(self, settings: Settings, ranks: int, stage: str, speeds: Speeds | None) -> Row:
        arrays = len(make_optimizer(settings).state_names) + bool(settings.ema)
        work = formulas.Workload(
            self.parameters, ranks, settings.precision, arrays, rounds(settings, ranks), settings.exact
        )
        transient = self.units and formulas.transient_bytes(stage, work, self.parameters / self.units)
        row = memory_row(formulas.model_state_bytes(stage, work), transient)
        row["bytes_sent_per_step"] = formulas.bytes_sent_per_step(stage, work)
        if speeds:
            row["compute_seconds"] = busiest_examples(settings, ranks) / speeds.samples_per_second
            row["communication_seconds"] = formulas.communication_seconds(
                stage, work, self.units or 1, speeds.bandwidth_among(ranks, ranks), speeds.latency
            )
            row["step_seconds"] = row["compute_seconds"] + row["communication_seconds"]
        return row

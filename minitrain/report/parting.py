"""Where two recorded runs part, and how the difference spreads over the layers."""

import math
from dataclasses import dataclass

from minitrain.check.findings import Findings
from minitrain.recording.entries import PASSES

COLUMNS = ("forward", "backward", "reduction", "update")
_COLUMN_OF = {"loss": "forward", "loss gradient": "backward"}  # The loss has no column of its own.
_MOST_STEPS = 4


@dataclass(frozen=True)
class Cell:
    text: str = ""
    shade: float = 0.0  # From 0 for no difference to 1 for a relative error of 1.
    is_first: bool = False


def spread_by_layer(found: Findings) -> tuple[list[int], dict[str, list[Cell]]]:
    """Some steps from the first difference on, and for each layer a cell per step and column."""
    start = found.first.step if found.first else 0
    steps = sorted({pair.key.step for pair in found.pairs if pair.key.step >= start})[:_MOST_STEPS]
    first = next((pair for pair in found.pairs if pair.differs), None)
    cells: dict[str, dict[tuple[int, str], Cell]] = {}
    for pair in sorted(found.pairs, key=lambda pair: PASSES[pair.key.what] != "forward"):
        key = pair.key
        layer = key.layer or key.tensor.rpartition(".")[0] or key.tensor or key.what
        during = _COLUMN_OF.get(key.what, PASSES[key.what])
        row = cells.setdefault(layer, {})
        old = row.setdefault((key.step, during), Cell("="))
        if pair.differs:
            shade = min(max(1 + math.log10(pair.error or 1e-20) / 10, 0.15), 1)
            text = f"{pair.error:.0e}" if shade > old.shade else old.text
            row[key.step, during] = Cell(text, max(shade, old.shade), old.is_first or pair is first)
    columns = [(step, during) for step in steps for during in COLUMNS]
    return steps, {layer: [row.get(column, Cell()) for column in columns] for layer, row in cells.items()}

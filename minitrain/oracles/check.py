"""One check: train here, train in the framework on the same inputs, and compare what both sides noted."""

import json
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from minitrain.comm.supervision.spawn import run_ranks
from minitrain.errors import UsageError
from minitrain.oracles import recordings, reference_folder, reference_process
from minitrain.oracles.bounds import Deviation, differences
from minitrain.oracles.cases import Case
from minitrain.oracles.references import exchange
from minitrain.oracles.references.exchange import Tensors
from minitrain.runs.folder import read_config

OUR_FOLDER = "ours"  # A folder named minitrain would hide the package from a Python started beside it.


@dataclass(frozen=True)
class OracleResult:
    differences: list[Deviation]
    theirs: Tensors
    inputs: Tensors

    @property
    def first_fault(self) -> Deviation | None:
        return next((difference for difference in self.differences if difference.too_large), None)

    @property
    def versions(self) -> str:
        return ", ".join(" ".join(pair) for pair in json.loads(self.theirs["versions"].item()).items())


class OracleCheck:
    """Making one refuses bad arguments; only `run` writes anything."""

    def __init__(
        self,
        case: Case,
        *,
        stage: str = "zero3",
        ranks: int | None = None,
        steps: int | None = None,
        python: str | None = None,
        recorded: bool = False,
        **mesh: Any,
    ) -> None:
        """`mesh` has any of the settings tp_size, pp_size, pipeline and slices, for minitrain's side."""
        self.case = case
        self.steps = case.usual_steps if steps is None else steps
        self.settings = replace(case.settings(stage, self.steps), **mesh)
        replica = self.settings.tp_size * self.settings.pp_size
        self.ranks = max(replica, exchange.REPLICAS) if ranks is None else ranks
        if not 1 <= self.ranks <= 64:
            raise UsageError(f"--ranks must be from 1 to 64, not {self.ranks}")
        if self.ranks % replica:
            raise UsageError(f"--ranks must be a multiple of --tp-size × --pp-size = {replica}, not {ranks}")
        if recorded and self.steps > case.usual_steps:
            raise UsageError(f"the recording of {case.recipe} has {case.usual_steps} steps, not {steps}")
        self.python = None if recorded else reference_process.find_python(case.framework, python)

    def run(self, out: Path) -> OracleResult:
        """Leaves two run folders in `out`: "ours", and one named after the framework."""
        case, settings = self.case, self.settings
        our_folder = out.absolute() / OUR_FOLDER
        in_epochs = settings.epochs * (settings.train_samples or 0) // settings.batch_size
        schedule_steps = settings.train_steps or in_epochs
        problem = asdict(settings) | {"framework": case.framework, "schedule_steps": schedule_steps}
        with tempfile.TemporaryDirectory(prefix="minitrain-oracle-") as name:
            scratch = Path(name)
            (scratch / exchange.PROBLEM).write_text(json.dumps(problem))
            job = run_ranks(self.ranks, ["-m", "minitrain.oracles.ours", scratch, our_folder])
            if (scratch / exchange.REFUSAL).exists():
                raise UsageError((scratch / exchange.REFUSAL).read_text(encoding="utf-8"))
            reference_process.require_success("minitrain's run", job)
            ours, inputs = exchange.load(scratch / exchange.OURS), exchange.load(scratch / exchange.INPUTS)
            if self.python is None:
                ours, theirs = recordings.folded(ours, inputs), recordings.load(case)
            else:
                reference_process.run_reference(case, self.python, scratch)
                theirs = exchange.load(scratch / exchange.THEIRS)
        reference_folder.write(out / case.framework, case.framework, theirs, inputs, read_config(our_folder))
        return OracleResult(differences(ours, theirs, case), theirs, inputs)

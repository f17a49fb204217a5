"""`check_stages`: what `minitrain check` does, for a model and a loss of one's own."""

from dataclasses import fields
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.check.comparisons import STEPS, Check
from minitrain.comm import Communicator
from minitrain.comm.supervision.launch import launch
from minitrain.comm.supervision.mpi_init import under_mpirun
from minitrain.engine.options import CommonOptions, least_ranks
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.losses import Loss
from minitrain.parallel.sharded_model import STAGES
from minitrain.train.settings import Settings
from minitrain.train.trainer import Trainer
from minitrain.validation import whole_number

_OPTIONS = {field.name for field in fields(CommonOptions)} | {"micro_batch_size"}


def check_stages(
    model: nn.Layer,
    x: Array,
    targets: Array,
    *,
    loss: Loss = nn.cross_entropy,
    steps: int = STEPS,
    ranks: int | None = None,
    across_micro_batches: bool = True,
    **options: Any,
) -> dict[str, float]:
    """Return each ZeRO stage's largest relative difference; raise AssertionError at the first tensor that differs.

    Copies of the model take `steps` steps of SGD on this one batch. `options` are the Engine's, such as `tp_size`,
    and `micro_batch_size`. Under mpirun the job's ranks are used. Otherwise `ranks` are started: by default as
    many as the mesh needs, and at least two. Turn `across_micro_batches` off for a loss or a layer that is
    meant to depend on the micro-batch.
    """
    if not len(x) or len(x) != len(targets):
        raise UsageError(f"the check needs a batch, but got {len(x)} inputs and {len(targets)} targets")
    if unknown := options.keys() - _OPTIONS:
        raise UsageError(f"check_stages has no option {min(unknown)}; it takes {', '.join(sorted(_OPTIONS))}")
    stages = [options["stage"]] if "stage" in options else list(STAGES)
    exact = bool(options.pop("exact", False))
    options.setdefault("precision", "fp64")
    options.setdefault("bucket_size", 0)
    steps = whole_number("steps", steps, 1)
    settings = Settings(**options, steps=steps, batch_size=len(x), shuffle=False, optimizer="sgd", lr=0.01)
    batch = np.asarray(x), np.asarray(targets)

    def make_trainer(model: nn.Layer, settings: Settings, comm: Communicator) -> Trainer:
        return Trainer(model, batch, settings=settings, loss=loss, comm=comm)

    def verdict(comm: Communicator) -> dict[str, float] | str:
        check = Check(make_trainer, model, settings, len(batch[0]), comm, exact)
        worst = dict.fromkeys(stages, 0.0)
        for stage in (*stages, None):
            for comparison in check.of_mesh(stage) if stage else check.of_cuts(across_micro_batches):
                if comparison.fails:
                    return str(comparison)
                if stage and comparison.findings:
                    worst[stage] = max(worst[stage], comparison.findings.largest_error)
        return worst

    ranks = least_ranks(vars(settings)) if ranks is None else ranks
    outcome = verdict(Communicator()) if under_mpirun() else launch(verdict, ranks=ranks)[0]
    if isinstance(outcome, str):
        raise AssertionError(outcome)
    return outcome

"""Time whole runs of minitrain, with data loading, guards and logging: WORKLOAD VARIANT, under mpirun."""

import contextlib
import io
import sys
import tempfile
from typing import Any

import numpy as np

from benchmarks.timing import (
    FFN_WIDTH,
    GPT_BATCH,
    GPTS,
    KV_HEADS,
    PIPELINE_MICRO_BATCHES,
    RANKS,
    VOCABULARY,
    WORKLOADS,
)
from benchmarks.turns import Clock
from minitrain import Communicator, Trainer, models, nn
from minitrain.data import Dataset
from minitrain.recipes.catalogue import recipe_settings
from minitrain.recipes.images import IMAGE_RECIPES

VARIANTS: dict[str, dict[str, Any]] = {
    **{stage: {"stage": stage} for stage in ("ddp", "zero1", "zero2", "zero3")},
    **{precision: {"stage": "ddp", "precision": precision} for precision in ("fp32", "fp16")},
    "tp": {"stage": "ddp", "tp_size": 2},
    "pp": {"stage": "ddp", "pp_size": 2, "micro_batch_size": GPT_BATCH // PIPELINE_MICRO_BATCHES},
}


def make_trainer(workload: str, steps: int, schedule: Any = None, **changes: Any) -> Trainer:
    """On random data, enough of it that no epoch ends."""
    if workload in GPTS:
        return _gpt_trainer(workload, steps, schedule, **changes)
    name, shape, batch_size, hidden, _ = WORKLOADS[workload]
    settings = recipe_settings(name, **{"batch_size": batch_size, "hidden": hidden, "steps": steps} | changes)
    rng, count = np.random.default_rng(0), settings.batch_size * (steps + 1)
    images = Dataset(rng.integers(0, 256, (count, *shape), np.uint8), rng.integers(0, 10, count))
    recipe = IMAGE_RECIPES[name]
    model = recipe.model(shape, 10, settings)
    return Trainer(
        model,
        images,
        (),
        settings,
        loss=recipe.loss,
        preprocess=recipe.preprocess,
        schedule=schedule,
        from_recipe=True,
    )


def _gpt_trainer(workload: str, steps: int, schedule: Any, **changes: Any) -> Trainer:
    """Without the recipe's clipping, as on PyTorch's side."""
    layers, heads, width, context, _ = GPTS[workload]
    recipe = "llama" if workload == "llama" else "gpt"
    settings = recipe_settings(recipe, batch_size=GPT_BATCH, steps=steps, clip_norm=None, **changes)
    windows = np.random.default_rng(0).integers(0, VOCABULARY, (GPT_BATCH * (steps + 1), context + 1))
    sizes = {"layers": layers, "heads": heads, "width": width}
    if workload == "llama":
        model = models.llama(VOCABULARY, **sizes, kv_heads=KV_HEADS, ffn_width=FFN_WIDTH)
    else:
        model = models.gpt(VOCABULARY, **sizes, context=context)
    return Trainer(
        model,
        (windows[:, :-1], windows[:, 1:]),
        (),
        settings,
        loss=nn.token_cross_entropy,
        schedule=schedule,
        from_recipe=True,
    )


def main(workload: str, variant: str) -> None:
    clock = Clock((WORKLOADS | GPTS)[workload][4], Communicator().rank, RANKS)

    def schedule(updates: int) -> float:
        """It is asked once a step, so from one tick to the next lies all that `fit` does for one."""
        clock.tick()
        return 1e-3

    trainer = make_trainer(workload, clock.ticks, schedule, **VARIANTS[variant])
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(out)


if __name__ == "__main__":
    main(*sys.argv[1:])

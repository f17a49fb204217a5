"""From names in the settings to an Engine, an optimiser, a learning rate and a cost formula's inputs."""

from dataclasses import fields
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.engine.engine import Engine
from minitrain.engine.options import CommonOptions
from minitrain.nn.experts import mixtures_in
from minitrain.optim import SGD, Adam, AdamW, Muon, Optimizer, schedules
from minitrain.train.batch_statistics import default_micro_batch, has_batch_statistics
from minitrain.train.examples import Examples
from minitrain.train.settings import Settings

_LONGEST_WARMUP = 100
ENDING_SCHEDULES = {
    "piecewise": schedules.piecewise,
    "cosine": schedules.cosine,
    "one-cycle": schedules.one_cycle,
}


def make_engine(
    model: nn.Layer,
    settings: Settings,
    own: Optimizer | None,
    comm: Communicator,
    train: Examples,
    split_logits: bool,
) -> Engine:
    options = {field.name: getattr(settings, field.name) for field in fields(CommonOptions)}
    options["split_logits"] = split_logits
    if settings.pp_size > 1 and train.count:
        options["example"] = train.load(np.arange(1), settings)[0]
    return Engine(model, own or make_optimizer(settings), comm=comm, l2=l2_strength(settings), **options)


def make_optimizer(settings: Settings) -> Optimizer:
    if settings.optimizer in ("sgd", "nesterov"):
        return SGD(settings.momentum, nesterov=settings.optimizer == "nesterov")
    betas = {"beta1": settings.beta1, "beta2": settings.beta2}
    if settings.optimizer == "adamw":
        return AdamW(settings.weight_decay, **betas)
    if settings.optimizer == "muon":
        return Muon(settings.weight_decay, momentum=settings.momentum, **betas)
    return Adam(bias_correction=settings.optimizer == "adam", **betas)


def own_objects(optimizer: Optimizer | None, schedule: object) -> dict[str, Any]:
    """What config.json should say where a program's own objects take the place of what the settings name."""
    own: dict[str, str] = {}
    if optimizer is not None:
        own["optimizer"] = type(optimizer).__name__.lower()
    if schedule is not None:
        own["schedule"] = getattr(schedule, "__name__", type(schedule).__name__)
    return own | {"own": list(own)} if own else {}


def open_defaults(
    model: nn.Layer, settings: Settings, examples: int, steps: int, ranks: int
) -> dict[str, Any]:
    """Values for the settings that were left open and change the result, so that a resumed run must keep them."""
    values = {}
    if settings.warmup_steps is None:
        values["warmup_steps"] = warmup_steps(settings, steps)
    if settings.micro_batch_size is None and has_batch_statistics(model):
        values["micro_batch_size"] = default_micro_batch(settings, examples, ranks)
    elif settings.micro_batch_size is None and mixtures_in(model):  # The balance term is over a micro-batch.
        values["micro_batch_size"] = settings.micro_batch_on(ranks)
    return values


def l2_strength(settings: Settings) -> float:
    """AdamW and Muon decay the weights themselves. For the others, weight decay is an L2 term in the loss."""
    return 0.0 if settings.optimizer in ("adamw", "muon") else settings.weight_decay


def warmup_steps(settings: Settings, total: int) -> int:
    return min(total // 10, _LONGEST_WARMUP) if settings.warmup_steps is None else settings.warmup_steps


def learning_rate(settings: Settings, updates: int, total: int) -> float:
    """After so many successful updates: a skipped step does not move the schedule.

    The rate climbs for `warmup_steps`, and the schedule then has the rest of the `total`, to fall to `min_lr`.
    """
    warmup, floor = warmup_steps(settings, total), settings.min_lr
    if updates < warmup:
        return settings.lr * (updates + 1) / (warmup + 1)
    if settings.schedule == "constant":
        return settings.lr
    t, height = updates - warmup, settings.lr - floor
    if settings.schedule == "step":
        return floor + schedules.step_decay(t, height, settings.lr_decay_every)
    return floor + ENDING_SCHEDULES[settings.schedule](t, height, max(total - warmup, 1))


def rounds(settings: Settings, ranks: int) -> int:
    """Micro-batches per replica in one step."""
    return -(-settings.batch_size // (settings.micro_batch_on(ranks) * settings.replicas_on(ranks)))

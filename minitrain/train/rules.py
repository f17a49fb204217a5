"""From names in the settings to an optimiser, a learning rate, a loss scale and a cost formula's inputs."""

from minitrain.meter.formulas import Workload
from minitrain.optim import SGD, Adam, AdamW, Optimizer, schedules
from minitrain.optim.loss_scale import LossScale
from minitrain.train.settings import Settings


def make_optimizer(settings: Settings) -> Optimizer:
    if settings.optimizer in ("sgd", "nesterov"):
        return SGD(settings.momentum, nesterov=settings.optimizer == "nesterov")
    if settings.optimizer == "adamw":
        return AdamW(settings.weight_decay)
    return Adam(bias_correction=settings.optimizer == "adam")


def l2_strength(settings: Settings) -> float:
    """AdamW decays the weights itself. For the others, weight decay is an L2 term in the loss."""
    return 0.0 if settings.optimizer == "adamw" else settings.weight_decay


def learning_rate(settings: Settings, updates: int, steps_per_epoch: int) -> float:
    """After so many successful updates: a skipped step does not move the schedule."""
    if settings.schedule == "constant":
        return settings.lr
    if settings.schedule == "step":
        return schedules.step_decay(updates, settings.lr, settings.lr_decay_every)
    curves = {"piecewise": schedules.piecewise, "cosine": schedules.cosine, "one-cycle": schedules.one_cycle}
    return curves[settings.schedule](updates, settings.lr, settings.epochs * steps_per_epoch)


def make_loss_scale(settings: Settings) -> LossScale | None:
    """By default only fp16 is scaled: bf16 has float32's range."""
    if settings.loss_scale is None:
        return LossScale() if settings.precision == "fp16" else None
    return LossScale(float(settings.loss_scale)) if settings.loss_scale else None


def workload(
    settings: Settings, parameters: float, ranks: int, optimizer: Optimizer | None = None
) -> Workload:
    arrays = len((optimizer or make_optimizer(settings)).state_names) + bool(settings.ema)
    rounds = -(-settings.batch_size // (settings.micro_batch_on(ranks) * ranks))
    return Workload(parameters, ranks, settings.precision, arrays, rounds, settings.exact)

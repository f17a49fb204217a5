"""A setting that would be ignored is refused, since whoever gave it expects another result."""

from collections.abc import Iterable
from dataclasses import fields

from minitrain.errors import UsageError
from minitrain.optim import Optimizer
from minitrain.train.from_settings import make_optimizer
from minitrain.train.settings import Settings
from minitrain.validation import flag

_NAMES = [field.name for field in fields(Settings)]
OF_A_RECIPE = _NAMES[_NAMES.index("recipe") :]
OF_THE_OPTIMIZER = ("momentum", "beta1", "beta2")
OF_THE_SCHEDULE = ("lr", "schedule", "warmup_steps", "min_lr", "lr_decay_every")


def of_settings(settings: Settings) -> dict[str, str]:
    """The settings that others leave without effect, each with the reason."""
    reasons = {}
    if settings.optimizer.startswith("adam"):
        reasons["momentum"] = f"applies to --optimizer sgd, nesterov or muon, not {settings.optimizer}"
    if settings.optimizer in ("sgd", "nesterov"):
        reasons["beta1"] = reasons["beta2"] = f"applies to Adam, AdamW and Muon, not {settings.optimizer}"
    if settings.schedule != "step":
        reasons["lr_decay_every"] = f"applies to --schedule step, not {settings.schedule}"
    if settings.schedule == "constant":
        reasons["min_lr"] = "applies to a --schedule that falls, not constant"
    if settings.train_steps:
        reasons["epochs"] = "has no effect beside --train-steps; give one of them"
    return reasons


def of_program(settings: Settings, optimizer: Optimizer | None, schedule: object) -> dict[str, str]:
    """The same for a Trainer that is handed its model and data, and perhaps its optimiser or schedule."""
    reasons = of_settings(settings)
    reasons |= dict.fromkeys(
        OF_A_RECIPE, "shapes only a recipe's model or data, and this Trainer has its own"
    )
    if schedule is not None:
        reasons |= dict.fromkeys(
            OF_THE_SCHEDULE, "has no effect, since the Trainer's `schedule` gives the rate"
        )
    if optimizer is not None:
        replaced = f"has no effect, since {optimizer!r} takes the place of the settings' optimiser"
        for name in OF_THE_OPTIMIZER:
            reasons[name] = replaced
            if getattr(optimizer, name, None) == getattr(settings, name):
                del reasons[name]
        if not isinstance(optimizer, type(make_optimizer(settings))):
            reasons["optimizer"] = replaced
        if (
            settings.optimizer in ("adamw", "muon")
            and getattr(optimizer, "weight_decay", 0) != settings.weight_decay
        ):
            reasons["weight_decay"] = replaced
    return reasons


def refuse(settings: Settings, reasons: dict[str, str], given: Iterable[str]) -> None:
    for name in given:
        if name in reasons and getattr(settings, name) != getattr(Settings, name):
            raise UsageError(f"{flag(name)} {reasons[name]}")

"""A run's settings: the Engine's options, and these. Each is the flag of that name; see docs/command-line.md."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from minitrain import validation
from minitrain.comm.communicator import COLLECTIVES, DEFAULT_TIMEOUT
from minitrain.data.text.token_files import TOKEN_TYPES
from minitrain.engine.options import CommonOptions, blocks_for, slices_for
from minitrain.engine.scheduling import schedule_name
from minitrain.engine.split_window import require_even_blocks
from minitrain.errors import UsageError
from minitrain.meter.formulas import SHARDED, STORAGE_BYTES
from minitrain.validation import flag

CHOICES = {
    "stage": tuple(SHARDED),
    "optimizer": ("sgd", "nesterov", "adam", "adam-uncorrected", "adamw", "muon"),
    "schedule": ("constant", "step", "piecewise", "cosine", "one-cycle"),
    "precision": tuple(STORAGE_BYTES),
    "collectives": tuple(COLLECTIVES),
}

# What a resumed run may change. The data may have moved, but its fingerprint must match.
FREE_ON_RESUME = {
    *("stage", "collectives", "bucket_size", "overlap", "recompute", "timeout", "data"),
    *("epochs", "steps", "train_steps", "target_accuracy", "evaluate_every", "eval_batch_size"),
    *("log_every", "trace", "record", "tensorboard", "checkpoint_every"),
    *("init_from", "test_data", "token_type"),
    *("tp_size", "pp_size", "cp_size", "ep_size", "pipeline", "virtual_stages"),
}

_CHECKS: dict[Callable[[str, Any], Any], tuple[str, ...]] = {
    partial(validation.whole_number, least=1): (
        *("epochs", "train_steps", "batch_size", "micro_batch_size", "eval_batch_size"),
        *("train_samples", "test_samples", "lr_decay_every", "lora_rank"),
        *("image_size", "layers", "heads", "kv_heads", "ffn_width", "width", "context"),
        *("experts", "active_experts", "tp_size", "pp_size", "cp_size", "ep_size"),
        *("slices", "context_blocks", "virtual_stages"),
    ),
    partial(validation.whole_number, least=0): (
        *("steps", "seed", "warmup_steps", "bucket_size", "checkpoint_every", "evaluate_every", "log_every"),
        "record",
    ),
    validation.amount: ("lr", "min_lr", "weight_decay", "clip_norm"),
    validation.share: ("momentum", "beta1", "beta2", "ema", "dropout"),
    validation.scale: ("loss_scale",),
    partial(validation.number, accepts=lambda v: v > 0, expected="above 0"): ("timeout",),
    partial(validation.number, accepts=lambda v: 0 <= v <= 100, expected="a fraction or a percentage"): (
        "target_accuracy",
    ),
}
_NONE_IS_ZERO = ("weight_decay", "log_every")


@dataclass(frozen=True, kw_only=True)
class Settings(CommonOptions):
    epochs: int = 1
    train_steps: int | None = None
    steps: int | None = None
    batch_size: int = 64
    micro_batch_size: int | None = None
    eval_batch_size: int = 100  # The same on any number of ranks, and so are an evaluation's bits.
    drop_last: bool = False
    shuffle: bool = True
    train_samples: int | None = None
    test_samples: int | None = None
    init_from: str | None = None
    lora_rank: int | None = None

    optimizer: str = "adam"
    lr: float = 1e-3
    momentum: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 0.0
    schedule: str = "constant"
    warmup_steps: int | None = 0  # None: a tenth of the run, and at most 100.
    min_lr: float = 0.0
    lr_decay_every: int = 100

    collectives: str = "ordered"
    timeout: float = DEFAULT_TIMEOUT

    checkpoint_every: int | None = None
    evaluate_every: int | None = None
    log_every: int = 100
    trace: bool = False
    record: int = 0
    tensorboard: bool = False
    target_accuracy: float | None = None

    # All from here on choose a recipe's model and data. A Trainer that is handed its own refuses them.
    recipe: str | None = None
    data: str | None = None
    test_data: str | None = None
    image_size: int | None = None
    pack: bool = False
    token_type: str | None = None
    hidden: tuple[int, ...] | None = None
    arch: str | None = None
    layers: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    width: int | None = None
    ffn_width: int | None = None
    experts: int | None = None
    active_experts: int | None = None
    context: int | None = None
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            validation.one_of(flag(name), getattr(self, name), choices)
        for check, names in _CHECKS.items():
            for name in names:
                value = getattr(self, name)
                if value is not None or (getattr(Settings, name) is not None and name != "warmup_steps"):
                    self._set(
                        name, check(flag(name), 0 if value is None and name in _NONE_IS_ZERO else value)
                    )
        if self.token_type is not None:
            validation.one_of("--token-type", self.token_type, TOKEN_TYPES)
        for field in fields(self):
            if isinstance(field.default, bool):
                self._set(field.name, bool(getattr(self, field.name)))
        if self.init_from is not None:
            self._set("init_from", os.fspath(self.init_from))
        if self.optimizer == "muon" and not self.momentum:
            self._set("momentum", 0.95)
        self._require("min_lr", self.min_lr <= self.lr, f"at most --lr, which is {self.lr}")
        self._require("hidden", all(width > 0 for width in self.hidden or ()), "widths above 0")
        self._require("momentum", self.optimizer != "nesterov" or self.momentum > 0, "above 0 for nesterov")
        if self.exact and self.micro_batch_size is None:
            raise UsageError(
                "--exact needs --micro-batch-size, since its default depends on the number of ranks"
            )
        slices_for(self.slices, self.tp_size, self.exact)
        blocks = blocks_for(self.context_blocks, self.cp_size, self.exact)
        if self.context is not None and blocks > 1:
            require_even_blocks(self.context, blocks)
        if self.exact and self.collectives != "ordered":
            raise UsageError(f"--exact needs --collectives ordered: {self.collectives} adds in another order")

    def replicas_on(self, ranks: int) -> int:
        """The data-parallel size."""
        return max(ranks // (self.tp_size * self.pp_size * self.cp_size), 1)

    def micro_batch_on(self, ranks: int) -> int:
        """By default one for each replica; in a pipeline 4P, which keeps the bubble under a fifth."""
        rounds = 4 * self.pp_size if self.pp_size > 1 else 1
        return self.micro_batch_size or -(-self.batch_size // (self.replicas_on(ranks) * rounds))

    def as_dict(self) -> dict[str, Any]:
        """Plain values: a pipeline schedule that is a function or a file stands by its name."""
        return vars(self) | {"pipeline": schedule_name(self.pipeline)}

    def training_part(self) -> dict[str, Any]:
        """The settings that a resumed run must keep, as JSON holds them."""
        values = {name: value for name, value in self.as_dict().items() if name not in FREE_ON_RESUME}
        values["slices"] = (self.slices or 1) if self.exact else None  # Otherwise the bits may change anyway.
        values["context_blocks"] = (self.context_blocks or 1) if self.exact else None
        return values | {"hidden": self.hidden and list(self.hidden)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Settings":
        """From a run's config.json. A setting that it lacks keeps its default."""
        known = [field.name for field in fields(cls) if field.name not in config.get("own", ())]
        values = {name: config[name] for name in known if name in config}
        try:
            if values.get("hidden") is not None:
                values["hidden"] = tuple(values["hidden"])
            return cls(**values)
        except (TypeError, UsageError) as error:
            raise UsageError(f"config.json is damaged: {error}") from error

    def _require(self, name: str, acceptable: bool, expected: str) -> None:
        validation.require(flag(name), getattr(self, name), acceptable, expected)


def training_part_of(saved: dict[str, Any]) -> dict[str, Any]:
    """What a resumed run must keep of a config.json or a checkpoint's settings, however old they are."""
    kept = Settings.from_config(saved).training_part()
    if kept["micro_batch_size"] is None:  # It went with the number of ranks, so it is free.
        del kept["micro_batch_size"]
    return {name: value for name, value in kept.items() if name not in saved.get("own", ())}

"""Every setting of a run. Each is the flag of the same name; docs/command-line.md explains them."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from minitrain.comm.communicator import COLLECTIVES, DEFAULT_TIMEOUT
from minitrain.errors import UsageError
from minitrain.meter.formulas import SHARDED, STORAGE_BYTES
from minitrain.nn.arrays import DType

CHOICES = {
    "stage": tuple(SHARDED),
    "optimizer": ("sgd", "nesterov", "adam", "adam-uncorrected", "adamw"),
    "schedule": ("constant", "step", "piecewise", "cosine", "one-cycle"),
    "precision": tuple(STORAGE_BYTES),
    "collectives": tuple(COLLECTIVES),
}

# What a resumed run may change. The data may have moved, but its fingerprint must match.
FREE_ON_RESUME = {
    *("stage", "collectives", "bucket_size", "overlap", "recompute", "timeout", "data"),
    *("epochs", "steps", "target_accuracy", "log_every", "trace", "tensorboard", "checkpoint_every"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    stage: str = "zero3"
    epochs: int = 1
    steps: int | None = None
    batch_size: int = 64
    micro_batch_size: int | None = None
    drop_last: bool = False
    shuffle: bool = True
    seed: int = 0
    train_samples: int | None = None
    test_samples: int | None = None

    optimizer: str = "adam"
    lr: float = 1e-3
    momentum: float = 0.0
    weight_decay: float = 0.0
    schedule: str = "constant"
    lr_decay_every: int = 100
    clip_norm: float | None = None
    ema: float = 0.0
    precision: str = "fp32"
    loss_scale: float | None = None

    exact: bool = False
    collectives: str = "ordered"
    bucket_size: int = 512 * 1024
    recompute: bool = False
    overlap: bool = False
    timeout: float = DEFAULT_TIMEOUT

    checkpoint_every: int | None = None
    log_every: int = 100
    trace: bool = False
    tensorboard: bool = False
    target_accuracy: float | None = None

    # These choose a recipe's model and data. A Trainer that is handed its own only records them.
    recipe: str | None = None
    data: str | None = None
    hidden: tuple[int, ...] | None = None
    arch: str | None = None
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        for name in (
            "epochs",
            "batch_size",
            "micro_batch_size",
            "train_samples",
            "test_samples",
            "lr_decay_every",
        ):
            self._require_whole(name, least=1)
        for name in ("steps", "seed", "bucket_size", "checkpoint_every", "log_every"):
            self._require_whole(name, least=0)
        for name in ("lr", "weight_decay", "clip_norm", "loss_scale"):
            self._require(name, 0 <= (getattr(self, name) or 0) < math.inf, "a finite number, at least 0")
        for name in ("momentum", "ema", "dropout"):
            self._require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")
        self._require("loss_scale", not 0 < (self.loss_scale or 0) < 1, "at least 1, or 0 for none")
        self._require("timeout", self.timeout > 0, "above 0")
        self._require(
            "target_accuracy", 0 <= (self.target_accuracy or 0) <= 100, "a fraction or a percentage"
        )
        self._require("hidden", all(width > 0 for width in self.hidden or ()), "widths above 0")
        self._require("momentum", self.optimizer != "nesterov" or self.momentum > 0, "above 0 for nesterov")
        if self.exact and self.micro_batch_size is None:
            raise UsageError(
                "--exact needs --micro-batch-size, since its default depends on the number of ranks"
            )
        if self.exact and self.collectives != "ordered":
            raise UsageError(f"--exact needs --collectives ordered: {self.collectives} adds in another order")

    @property
    def storage_dtype(self) -> DType:
        """Of parameters, gradients and activations."""
        if self.precision == "bf16":
            import ml_dtypes

            bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(f"f{STORAGE_BYTES[self.precision]}")

    @property
    def master_dtype(self) -> DType:
        """Of arithmetic, master weights and optimiser state."""
        return np.dtype(np.float64 if self.precision == "fp64" else np.float32)

    def micro_batch_on(self, ranks: int) -> int:
        return self.micro_batch_size or -(-self.batch_size // ranks)

    def training_part(self) -> dict[str, Any]:
        """The settings that a resumed run must keep, as JSON holds them."""
        values = {name: value for name, value in asdict(self).items() if name not in FREE_ON_RESUME}
        return values | {"hidden": self.hidden and list(self.hidden)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Settings":
        """From a run's config.json. A setting that it lacks keeps its default."""
        values = {field.name: config[field.name] for field in fields(cls) if field.name in config}
        try:
            if values.get("hidden") is not None:
                values["hidden"] = tuple(values["hidden"])
            return cls(**values)
        except (TypeError, UsageError) as error:
            raise UsageError(f"config.json is damaged: {error}") from error

    def _require_whole(self, name: str, least: int) -> None:
        value = getattr(self, name)
        acceptable = value is None or (isinstance(value, int) and least <= value < 2**63)
        self._require(name, acceptable, f"a whole number, at least {least}")

    def _require(self, name: str, acceptable: bool, expected: str) -> None:
        if not acceptable:
            raise UsageError(f"{flag(name)} must be {expected}, not {getattr(self, name)!r}")


def flag(name: str) -> str:
    return "--no-shuffle" if name == "shuffle" else "--" + name.replace("_", "-")

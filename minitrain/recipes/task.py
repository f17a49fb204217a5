"""What a recipe makes of its settings."""

from dataclasses import dataclass, field
from typing import Any

from minitrain import nn
from minitrain.data import Preprocess
from minitrain.nn.losses import Loss
from minitrain.train.settings import Settings


@dataclass(frozen=True)
class TrainingTask:
    """All that a Trainer needs. `about` goes into config.json, and is enough to rebuild the model."""

    settings: Settings  # With whatever was left open, such as the data's place, filled in.
    model: nn.Layer
    train: Any = ()
    test: Any = ()
    loss: Loss = nn.cross_entropy
    preprocess: Preprocess | None = None
    about: dict[str, Any] = field(default_factory=dict)

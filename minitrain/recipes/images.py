"""Five published training scripts for images, each as a declaration. docs/recipes.md names their sources."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from minitrain import data, models, nn
from minitrain.comm import Communicator
from minitrain.data import Preprocess
from minitrain.errors import UsageError
from minitrain.nn.losses import Loss
from minitrain.recipes.load_once import load_everywhere
from minitrain.recipes.task import TrainingTask
from minitrain.train.settings import Settings


@dataclass(frozen=True)
class ImageRecipe:
    model: Callable[[Sequence[int], int, Settings], nn.Sequential]  # Of image shape, classes and settings.
    defaults: dict[str, Any]
    preprocess: Preprocess = field(default_factory=Preprocess)
    loss: Loss = nn.cross_entropy
    lr_batch_size: int | None = None  # If set, the default rate is for this batch size and scales with it.

    def task(
        self, settings: Settings, comm: Communicator, config: dict[str, Any] | None = None
    ) -> TrainingTask:
        """Collective: loads the data."""
        if settings.pack or settings.token_type:
            raise UsageError(f"--pack and --token-type are for text, not for the {settings.recipe} recipe")
        self.model((32, 32, 3), 10, settings)  # A bad --arch should not have to wait for a download.
        loaded = load_data(settings, comm)
        settings = replace(settings, data=loaded.source, test_data=loaded.test_source)
        shape = loaded.train.images.shape[1:]
        about = {
            "data_description": loaded.description,
            "data_fingerprint": loaded.fingerprint,
            "image_shape": shape,
            "class_names": loaded.class_names,
            "image_bits": loaded.bits,
            "standardised": loaded.standardised,
        }
        model = self.model(shape, len(loaded.class_names), settings)
        return TrainingTask(
            settings, model, loaded.train, loaded.test, self.loss, self._preprocess(about), about
        )

    def rebuilds(self, config: dict[str, Any]) -> bool:
        return "image_shape" in config and "class_names" in config

    def task_of_run(self, config: dict[str, Any]) -> TrainingTask:
        settings = Settings.from_config(config)
        model = self.model(config["image_shape"], len(config["class_names"]), settings)
        return TrainingTask(settings, model, loss=self.loss, preprocess=self._preprocess(config))

    def _preprocess(self, about: dict[str, Any]) -> Preprocess:
        """Pixels that were saved standardised reach the model as they were saved."""
        if about.get("standardised"):
            return Preprocess(pad=self.preprocess.pad, flip=self.preprocess.flip)
        return self.preprocess


def load_data(settings: Settings, comm: Communicator) -> data.Data:
    def load(source: str | None, test: str | None) -> data.Data:
        return data.load(source, test_data=test, image_size=settings.image_size)

    return load_everywhere(load, settings, comm)


def _depth(settings: Settings) -> int:
    match = re.fullmatch(r"resnet-?(\d{1,4})", (settings.arch or "").lower())
    if match is None:
        raise UsageError(f"--arch must be resnet20, 32, 44, 56, 110 or 1202, not {settings.arch!r}")
    return int(match[1])


# fmt: off
IMAGE_RECIPES = {
    "mlp": ImageRecipe(
        lambda shape, classes, s: models.mlp(shape, classes, hidden=s.hidden or (), dropout=s.dropout),
        {"hidden": (256,), "optimizer": "adam", "lr": 0.01, "schedule": "step", "batch_size": 60, "epochs": 1},
    ),
    "flax-cnn": ImageRecipe(
        lambda shape, classes, s: models.flax_cnn(shape, classes, dropout=s.dropout),
        {"optimizer": "adamw", "lr": 1e-3, "weight_decay": 1e-4, "batch_size": 64, "drop_last": True,
         "epochs": 2},
        Preprocess(scale=1.0),
    ),
    "xla-convnet": ImageRecipe(
        lambda shape, classes, s: models.xla_convnet(shape, classes, dropout=s.dropout),
        {"optimizer": "sgd", "lr": 0.01, "momentum": 0.5, "batch_size": 128, "epochs": 18},
        Preprocess(mean=(0.1307,), std=(0.3081,)),
        loss=nn.nll,
        lr_batch_size=128,
    ),
    "mlx-resnet": ImageRecipe(
        lambda shape, classes, s: models.resnet(shape, classes, depth=_depth(s), dropout=s.dropout),
        {"data": "cifar10", "arch": "resnet20", "optimizer": "adam-uncorrected", "lr": 1e-3,
         "batch_size": 256, "epochs": 30},
        Preprocess(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), pad=4, flip=True),
    ),
    "haiku-resnet": ImageRecipe(
        lambda shape, classes, s: models.resnet(shape, classes, depth=_depth(s), style="haiku", dropout=s.dropout),
        {"data": "cifar10", "arch": "resnet32", "optimizer": "sgd", "lr": 0.1, "momentum": 0.9,
         "schedule": "one-cycle", "weight_decay": 1e-4, "batch_size": 128, "drop_last": True, "epochs": 200,
         "precision": "fp16"},
        Preprocess(mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.2010), pad=4, flip=True),
    ),
}
# fmt: on

"""The layouts in PyTorch of a model that is being trained, which `export` needs and a checkpoint cannot tell."""

from typing import Any

import numpy as np

from minitrain.interop.pytorch.layouts import InputShapeNeeded, Layouts, layouts_of
from minitrain.train.callbacks import Training


def layouts_in(trainer: Training) -> Layouts:
    """An example is loaded only if its shape matters."""
    try:
        return layouts_of(trainer.model)
    except InputShapeNeeded:
        if not trainer.train_examples.count:
            raise
    x, _ = trainer.train_examples.load(np.arange(1), trainer.settings)
    return layouts_of(trainer.model, x.shape[1:])


def layouts_record(trainer: Training) -> dict[str, Any]:
    """The entry of config.json. A recipe needs none, since its model can be built again."""
    if "data_description" in trainer.about or not trainer.train_examples.count:
        return {}
    return {"torch_layouts": layouts_in(trainer).as_json()}

"""A checkpoint's weights, read one tensor at a time."""

import weakref
from pathlib import Path

from minitrain import nn
from minitrain.errors import UsageError
from minitrain.nn.arrays import LazyWeights
from minitrain.nn.lora import merged
from minitrain.runs.checkpoint_file import CheckpointReader
from minitrain.runs.layer_settings import require_same_layers


class CheckpointWeights(LazyWeights):
    """The master weights, or their average, and the buffers, with any LoRA merged and no optimiser state.

    The file stays open, so all are of one `step` even if a run that is still training replaces it. A `model` is
    refused if its layers are not those that the weights were trained in.
    """

    def __init__(self, path: Path, *, ema: bool = False, model: nn.Layer | None = None) -> None:
        reader = CheckpointReader(path)
        weakref.finalize(self, reader.close)
        if ema and not any(key.startswith("ema/") for key in reader.names()):
            raise UsageError(f"{path.parent} was trained without --ema, so it has no averaged weights")
        keys = {  # Frozen weights have no average, and so stand for their own.
            key.removeprefix(group): key
            for group in ("buffers/", "weights/", *["ema/"] * ema)
            for key in reader.names()
            if key.startswith(group)
        }
        layers = reader.state.get("layer_settings", {})
        adapted = {n: own for n, own in layers.items() if f"{n}.lora_a.weight".lstrip(".") in keys}
        scales = {name: own["alpha"] / own["rank"] for name, own in adapted.items()}
        weights = merged(LazyWeights(keys, lambda name: reader.read(keys[name])), scales)
        super().__init__(weights, weights.__getitem__)
        self.step = int(reader.state["position"]["step"])
        self.layer_settings = {name: own for name, own in layers.items() if name not in adapted}
        if model is not None:
            saved, settings = self.layer_settings, reader.state.get("settings")
            # Before version 0.2 only a recipe's run recorded anything: its --heads.
            if "layer_settings" not in reader.state and isinstance(settings, dict) and settings.get("heads"):
                saved = {name: {"heads": settings["heads"]} for name in model.named_layers()}
            require_same_layers(saved, model, path)

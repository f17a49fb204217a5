"""What a step should send round the context ring and to the experts, worked out from the model's shapes."""

from itertools import pairwise

import numpy as np

from minitrain import nn
from minitrain.data import batching
from minitrain.engine.split_window import has_tokens
from minitrain.meter.formulas import expert_bytes, ring_bytes
from minitrain.nn.experts import mixtures_in
from minitrain.train.callbacks import Training


def formula_by_group(trainer: Training) -> dict[str, float]:
    """Bytes per step, for the rank that sends the most. A group is left out if the shapes do not tell."""
    settings, examples, mesh = trainer.settings, trainer.train_examples, trainer.engine.mesh
    if examples.arrays is None:
        window = settings.context
    else:
        x = examples.arrays[0]
        window = x.shape[1] if has_tokens(x) else 1
    if not window:
        return {}
    batch = np.arange(min(settings.batch_size, examples.count))
    size = settings.micro_batch_on(mesh.world.size)
    formulas, storage = {}, (settings.precision, settings.recompute)
    if mesh.context.size > 1 and (widths := _key_and_value_widths(trainer.model)):
        tokens = window * sum(map(len, batching.micro_batches(batch, size, 0, mesh.data.size)))
        elements = tokens * _most_on_a_rank(widths, trainer) / mesh.tensor.size
        formulas["context"] = ring_bytes(elements, trainer.engine.options.block_count, *storage)
    if mesh.experts.size > 1:
        rows = {
            each.name: float(each.active * each.router.weight.shape[0]) for each in mixtures_in(trainer.model)
        }
        elements = len(batch) * window / mesh.sharding.size * _most_on_a_rank(rows, trainer)
        formulas["experts"] = expert_bytes(elements, mesh.experts.size, *storage)
    return formulas


def _most_on_a_rank(by_layer: dict[str, float], trainer: Training) -> float:
    """The largest sum over one pipeline rank's layers."""
    by_rank = np.zeros(trainer.engine.mesh.pipeline.size)
    for stage in trainer.engine.placement["stages"]:
        prefixes = tuple(f"{name}." for name in stage["layers"])
        by_rank[stage["rank"]] += sum(
            size for name, size in by_layer.items() if f"{name}.".startswith(prefixes)
        )
    return float(by_rank.max())


def _key_and_value_widths(model: nn.Layer) -> dict[str, float] | None:
    """By attention layer. It has no weights, so its width is that of the Linear before it."""
    layers, widths = model.named_layers().values(), {}
    for sequence in (layer.layers.values() for layer in layers if isinstance(layer, nn.Sequential)):
        for before, layer in pairwise(sequence):
            if isinstance(layer, nn.CausalAttention) and hasattr(before, "weight"):
                kv_heads = getattr(layer, "kv_heads", layer.heads)
                widths[layer.name] = before.weight.shape[1] * 2 * kv_heads / (layer.heads + 2 * kv_heads)
    return widths if len(widths) == sum(isinstance(layer, nn.CausalAttention) for layer in layers) else None

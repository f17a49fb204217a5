"""What a step should send round the ring of context parallelism, worked out from the model's shapes."""

from itertools import pairwise

import numpy as np

from minitrain import nn
from minitrain.data import batching
from minitrain.meter.formulas import ring_bytes
from minitrain.train.callbacks import Training


def ring_bytes_per_step(trainer: Training) -> float | None:
    """For the rank that sends the most. None if there is no ring, or the shapes do not tell."""
    settings, examples, mesh = trainer.settings, trainer.train_examples, trainer.engine.mesh
    if settings.cp_size == 1:
        return None
    window = settings.context if examples.arrays is None else examples.arrays[0].shape[1]
    widths = _key_and_value_widths(trainer.model)
    if not window or widths is None:
        return None
    by_rank = np.zeros(mesh.pipeline.size)
    for stage in trainer.engine.placement["stages"]:
        prefixes = tuple(f"{name}." for name in stage["layers"])
        by_rank[stage["rank"]] += sum(
            width for name, width in widths.items() if f"{name}.".startswith(prefixes)
        )
    batch, size = (
        np.arange(min(settings.batch_size, examples.count)),
        settings.micro_batch_on(mesh.world.size),
    )
    windows = sum(map(len, batching.micro_batches(batch, size, 0, mesh.data.size)))
    elements = windows * window * float(by_rank.max()) / mesh.tensor.size
    return ring_bytes(elements, trainer.engine.options.block_count, settings.precision, settings.recompute)


def _key_and_value_widths(model: nn.Layer) -> dict[str, float] | None:
    """By attention layer. It has no weights, so its width is that of the Linear before it."""
    layers, widths = model.named_layers().values(), {}
    for sequence in (layer.layers.values() for layer in layers if isinstance(layer, nn.Sequential)):
        for before, layer in pairwise(sequence):
            if isinstance(layer, nn.CausalAttention) and hasattr(before, "weight"):
                kv_heads = getattr(layer, "kv_heads", layer.heads)
                widths[layer.name] = before.weight.shape[1] * 2 * kv_heads / (layer.heads + 2 * kv_heads)
    return widths if len(widths) == sum(isinstance(layer, nn.CausalAttention) for layer in layers) else None

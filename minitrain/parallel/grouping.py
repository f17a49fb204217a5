"""Cut a model into units."""

import copy

from minitrain import nn
from minitrain.errors import UsageError
from minitrain.meter.meter import Meter
from minitrain.nn.arrays import DType
from minitrain.nn.mixed_precision import with_storage
from minitrain.parallel.unit import Unit


def group_layers(model: nn.Layer, bucket_elements: int) -> list[dict[str, nn.Layer]]:
    """Runs of top-level layers, each with at most `bucket_elements` parameters unless one layer has more.

    Few large collectives are cheaper than many small ones, but ZeRO's peak memory grows with the unit.
    """
    passes = type(model).forward, type(model).backward
    is_chain = passes == (nn.Sequential.forward, nn.Sequential.backward)  # A subclass's own must be run.
    layers = model.layers if isinstance(model, nn.Sequential) and is_chain else {"model": model}
    groups: list[dict[str, nn.Layer]] = [{}]
    home: dict[nn.Parameter, int] = {}
    filled = 0
    for name, layer in layers.items():
        parameters = layer.named_parameters().values()
        size = sum(parameter.size for parameter in parameters if parameter not in home)
        if size and filled and filled + size > bucket_elements:
            groups.append({})
            filled = 0
        for parameter in parameters:
            if home.setdefault(parameter, len(groups)) != len(groups):
                raise UsageError(
                    f"{parameter.name} is tied to layer {name}, which falls in another unit. Put the layers "
                    "that share it inside one nn.Sequential, or raise the bucket size"
                )
        groups[-1][name] = layer
        filled += size
    if not home:
        raise UsageError("the model has no parameters to train")
    return groups


def make_units(
    model: nn.Layer, *, ranks: int, dtype: DType, bucket_size: int, recompute: bool, meter: Meter
) -> list[Unit]:
    """`bucket_size` is in bytes. The units share the model's parameters, but leave its layers as they are."""
    units: list[Unit] = []
    for group in group_layers(model, bucket_size // dtype.itemsize):
        weighted = [name for name, layer in group.items() if layer.named_parameters()]
        if not units and type(group[weighted[0]]) in (nn.Linear, nn.Conv2d):
            first = group[weighted[0]] = copy.copy(group[weighted[0]])
            first.needs_input_gradient = False
        layers = list(group.values())
        if recompute:
            layers = _recomputed(layers)
        name = weighted[0] if len(weighted) == 1 else f"{weighted[0]}…{weighted[-1]}"
        units.append(Unit(name, with_storage(nn.Sequential(*layers), dtype), ranks, dtype, meter))
    return units


def _recomputed(layers: list[nn.Layer]) -> list[nn.Layer]:
    """About √n runs of √n layers, which keeps the fewest activations alive (Chen et al., 2016)."""
    length = round(len(layers) ** 0.5)
    return [nn.Recompute(nn.Sequential(*layers[i : i + length])) for i in range(0, len(layers), length)]

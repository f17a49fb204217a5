"""Cut a model into units: open its containers into one chain of layers, and group neighbours by size."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from minitrain import nn
from minitrain.engine.guards.layers import guarded
from minitrain.errors import UsageError
from minitrain.meter.meter import Meter
from minitrain.nn.arrays import DType
from minitrain.nn.containers import recomputed_runs
from minitrain.nn.layer import is_plain
from minitrain.nn.mixed_precision import with_storage
from minitrain.nn.parameter import RunningAverage
from minitrain.parallel.frozen import ForwardOnly
from minitrain.parallel.sharded_model import unit_for
from minitrain.parallel.tensor import ColumnParallelLinear
from minitrain.parallel.tied_weights import TiedCopy
from minitrain.parallel.unit import Unit


@dataclass(frozen=True, eq=False)
class ChainLink:
    """One layer of the chain, which is never cut."""

    name: str
    layer: nn.Layer
    parameters: tuple[nn.Parameter, ...]
    needs_dx: bool  # Whether anything before it learns.

    @property
    def learns(self) -> bool:
        return not all(tensor.frozen for tensor in (*self.parameters, *self.layer.named_buffers().values()))


def chain_of(model: nn.Layer) -> list[ChainLink]:
    links: list[ChainLink] = []
    for name, layer in _opened("", model):
        parameters = tuple(layer.named_parameters().values())
        needs_dx = bool(links) and (links[-1].needs_dx or links[-1].learns)
        links.append(ChainLink(name or "model", layer, parameters, needs_dx))
    held, reached = model.named_parameters(), {p for link in links for p in link.parameters}
    if not held:
        raise UsageError("the model has no parameters to train")
    if unreached := [name for name, parameter in held.items() if parameter not in reached]:
        raise UsageError(f"{unreached[0]} is in none of its Chain's links, so it would never be used")
    if len(reached) > len(held):
        raise UsageError("a Chain's links() makes a layer with weights; keep that layer in an attribute")
    return links


def _opened(name: str, layer: nn.Layer) -> Iterator[tuple[str, nn.Layer]]:
    if layer.is_unit:
        yield name, layer
    elif isinstance(layer, nn.Sequential) and is_plain(layer, nn.Sequential):
        for key, inner in layer.layers.items():
            yield from _opened(f"{name}.{key}".strip("."), inner)
    elif isinstance(layer, nn.Chain) and is_plain(layer, nn.Chain):
        for inner in layer.links():
            yield from _opened(inner.name or type(inner).__name__, inner)
    else:
        yield name, layer


def group_links(links: list[ChainLink], bucket_elements: int) -> list[list[ChainLink]]:
    """Runs of links, each with at most `bucket_elements` parameters unless one link has more.

    Few large collectives are cheaper than many small ones, but ZeRO's peak memory grows with the unit.
    """
    groups: list[list[ChainLink]] = [[]]
    held: set[nn.Parameter] = set()
    filled, closed = 0, False
    for link in links:
        added = sum(parameter.size for parameter in link.parameters if parameter not in held)
        overflows = added and filled + added > bucket_elements
        if link.parameters and held and (overflows or closed or link.layer.is_unit):
            groups.append([])
            held, filled, added = set(), 0, sum(parameter.size for parameter in link.parameters)
        groups[-1].append(link)
        if link.parameters:
            held.update(link.parameters)
            filled, closed = filled + added, link.layer.is_unit
    return groups


def make_units(
    model: nn.Layer, *, ranks: int, dtype: DType, bucket_size: int, recompute: bool, meter: Meter
) -> list[Unit]:
    """The units on no mesh, as the assignments build them. `bucket_size` is in bytes.

    They share the model's parameters, but leave its layers as they are.
    """
    groups = group_links(chain_of(model), bucket_size // dtype.itemsize)
    return units_of(groups, [0] * len(groups), 0, ranks=ranks, dtype=dtype, recompute=recompute, meter=meter)


def units_of(
    groups: list[list[ChainLink]],
    pipeline_ranks: list[int],
    pipeline_rank: int,
    *,
    ranks: int,
    dtype: DType,
    recompute: bool,
    meter: Meter,
    wrap: Callable[[nn.Layer], nn.Layer] = lambda layer: layer,
) -> list[Unit]:
    """A unit for each group that `pipeline_ranks` puts on this `pipeline_rank`.

    It lies inside a `TiedCopy` for each set of weights that it shares with other groups.
    """
    users: dict[nn.Parameter, tuple[int, ...]] = {}
    for number, group in enumerate(groups):
        for parameter in parameters_of(group):
            users[parameter] = (*users.get(parameter, ()), number)
    ties: dict[tuple[tuple[int, ...], bool], list[nn.Parameter]] = {}
    for parameter, numbers in users.items():
        if len(numbers) > 1:
            ties.setdefault((numbers, parameter.frozen), []).append(parameter)

    units = []
    for number, group in enumerate(groups):
        if pipeline_ranks[number] != pipeline_rank:
            continue
        weighted = [link.name for link in group if link.parameters]
        name = weighted[0] if len(weighted) == 1 else f"{weighted[0]}…{weighted[-1]}"
        own = [parameter for parameter in parameters_of(group) if users[parameter] == (number,)]
        unit = unit_for(name, wrap(_runnable(group, dtype, recompute)), own, ranks, dtype, meter)
        for (numbers, _), tied in ties.items():
            if number in numbers:
                homes = [pipeline_ranks[n] for n in numbers]
                unit = TiedCopy(tied, unit, ranks, number == numbers[0], homes)
        units.append(unit)
    return units


def parameters_of(group: list[ChainLink]) -> list[nn.Parameter]:
    return list(dict.fromkeys(parameter for link in group for parameter in link.parameters))


def buffers_of(group: list[ChainLink]) -> list[RunningAverage]:
    return [buffer for link in group for buffer in link.layer.named_buffers().values()]


def _runnable(group: list[ChainLink], dtype: DType, recompute: bool) -> nn.Layer:
    layers = []
    for link in group:
        layer = link.layer
        if not link.needs_dx and type(layer) in (nn.Linear, nn.Conv2d, ColumnParallelLinear):
            layer = copy.copy(layer)
            layer.needs_input_gradient = False
        layers.append(guarded(with_storage(layer, dtype), link.needs_dx))
    idle = [link for link in group if not link.needs_dx and not link.learns]
    frozen: list[nn.Layer] = []
    if parameters_of(idle):
        frozen, layers = [ForwardOnly(nn.Sequential(*layers[: len(idle)]))], layers[len(idle) :]
    if recompute and layers:
        layers = [nn.Recompute(nn.Sequential(*run)) for run in recomputed_runs(layers)]
    return nn.Sequential(*frozen, *layers)

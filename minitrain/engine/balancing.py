"""Where to cut a chain into pipeline stages, so that each has about the same work."""

import copy

import numpy as np

from minitrain import nn
from minitrain.engine.grouping import ChainLink
from minitrain.engine.guards.layers import guarded
from minitrain.engine.precision import as_input
from minitrain.nn.arrays import Array
from minitrain.nn.experts import expert_parameters, mixtures_in

# These have weights, but no matrix product.
_LIGHT = (nn.Embedding, nn.PositionEmbedding, nn.BatchNorm, nn.LayerNorm, nn.RMSNorm)


def possible_starts(groups: list[list[ChainLink]], keep_ties: bool) -> list[int]:
    """The places in the chain where a pipeline stage may begin: before each link with real work but the first.

    A tie within a unit adds its gradients in another order than one across units, so an exact run keeps those.
    """
    starts, offset = [], 0
    for group in groups:
        for index, link in enumerate(group):
            earlier = {parameter for other in group[:index] for parameter in other.parameters}
            cuts_a_tie = any(
                parameter in earlier for other in group[index:] for parameter in other.parameters
            )
            if _is_heavy(link) and not (keep_ties and cuts_a_tie):
                starts.append(offset + index)
        offset += len(group)
    links = [link for group in groups for link in group]
    first = next((index for index, link in enumerate(links) if _is_heavy(link)), 0)
    return [start for start in starts if start > first]


def costs(links: list[ChainLink], example: Array | None) -> list[float]:
    """Multiply-adds: a link's weights times the positions, pixels or tokens, at which it applies them.

    Without an `example` input every link is taken to have one position, which is wrong only for convolutions.
    """
    positions = [1] * len(links) if example is None else _positions(links, example[:1])
    sizes = [_active_size(link) * _is_heavy(link) for link in links]
    return [float(size * count) for size, count in zip(sizes, positions, strict=True)]


def balanced_starts(work: list[float], starts: list[int], stages: int) -> list[int]:
    """Where each stage begins: the choice from `starts` with the least Σ (a stage's work)², by dynamic programming."""
    edges = [0, *starts, len(work)]
    done = np.concatenate([[0], np.cumsum(work)])[edges]
    # Indexed by [end, start].
    squares = np.where(np.tri(len(edges), k=-1, dtype=bool), (done[:, None] - done) ** 2, np.inf)
    best, choices = squares[:, 0], []
    for _ in range(stages - 1):
        choices.append((squares + best).argmin(axis=1))
        best = (squares + best).min(axis=1)
    chosen = [len(edges) - 1]
    for choice in reversed(choices):
        chosen.append(int(choice[chosen[-1]]))
    return [0, *(edges[edge] for edge in reversed(chosen[1:]))]


def _active_size(link: ChainLink) -> float:
    """The parameters that one position meets: of a mixture's E experts, only k."""
    unused = sum(
        sum(p.size for p in expert_parameters(mixture)) * (1 - mixture.active / mixture.count)
        for mixture in mixtures_in(link.layer)
    )
    return sum(parameter.size for parameter in link.parameters) - unused


def _is_heavy(link: ChainLink) -> bool:
    return bool(link.parameters) and not isinstance(link.layer, _LIGHT)


def _positions(links: list[ChainLink], x: Array) -> list[int]:
    """Run one example through weights of zeros, one link's at a time."""
    x, found = as_input(x, np.dtype(np.float32), np.dtype(np.float32)), []
    for link in links:
        layer = copy.deepcopy(link.layer)  # The user's may have starting values in `data`.
        for parameter in layer.named_parameters().values():
            parameter.data = np.zeros(parameter.shape, np.float32)
        with np.errstate(all="ignore"):
            x, _ = guarded(layer).forward(x, nn.Context(training=False))
        found.append(x.size // x.shape[-1] if isinstance(x, np.ndarray) else 1)
    return found

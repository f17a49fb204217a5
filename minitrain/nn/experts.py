"""A mixture of experts (Shazeer et al., 2017): E small networks, of which a router picks k for each token.

So the weights grow with E, but the work per token only with k. No token is dropped, however many choose one expert.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minitrain import validation
from minitrain.errors import UsageError
from minitrain.nn import init
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.nn.layer import Layer
from minitrain.nn.linear import Linear
from minitrain.nn.parameter import Parameter


def route(logits: Array, active: int) -> tuple[Array, Array]:
    """p = softmax(logits), (…, E), and each token's k likeliest experts in ascending order, (…, k).

    Of two experts with equal p, the one with the lower number wins.
    """
    p = np.exp(logits - logits.max(axis=-1, keepdims=True))
    p /= p.sum(axis=-1, keepdims=True)
    return p, np.sort(np.argsort(-p, axis=-1, kind="stable")[..., :active], axis=-1)


def dispatch(x: Array, chosen: Array, experts: int) -> tuple[Array, Array, Array]:
    """One row of x for each of the T·k choices, sorted by expert and then by token, so an expert's lie together.

    Returns the rows (T·k, C), the number for each expert (E,), and `order`: row i is for `chosen.flat[order[i]]`.
    """
    order = np.argsort(chosen, axis=None, kind="stable")
    rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
    return rows, np.bincount(chosen.reshape(-1), minlength=experts), order


def combine(results: Array, order: Array, p: Array, chosen: Array) -> tuple[Array, Array]:
    """From the experts' results for those rows: y (…, C), and each token's k results before weighting, (…, k, C)."""
    outputs = _unsorted(results, order).reshape(*chosen.shape, results.shape[-1])
    return (np.take_along_axis(p, chosen, axis=-1)[..., None] * outputs).sum(axis=-2), outputs


def balance_slope(load: Array, active: int, balance: float) -> Array:
    """∂term/∂pₑ, (E,), which is the same for every token. Expert e was chosen `load[e]` times."""
    choices = max(int(load.sum()), 1)
    slope: Array = balance * len(load) * (load / choices) * active / choices
    return slope


class MixtureOfExperts(Layer):
    """(…, features) → (…, features). Each expert takes (tokens, features) to the same shape, a token at a time.

    Left alone, a router learns to favour a few experts. So the layer adds `balance` · E·Σₑ fₑ Pₑ to the loss, under
    the name "balance" (Fedus et al., 2021). Over the micro-batch, fₑ is the share of the choices that fell on expert
    e, and Pₑ is its mean probability. E·Σₑ fₑ Pₑ is 1 if the load is even.
    """

    uses_ring = True  # It can work on a part of its window; see parallel/context.py.

    def __init__(
        self, features: int, experts: Sequence[Layer], *, active: int = 2, balance: float = 0.01
    ) -> None:
        self.count = len(experts)
        self.active = validation.whole_number("the number of active experts", active, least=1)
        self.balance = validation.amount("balance", balance)
        if self.active > self.count:
            raise UsageError(f"a token cannot have {active} active experts out of {self.count}")
        self.router = Linear(features, self.count, bias=False, weight_init=init.normal(0.02))
        self.experts = Experts(experts)

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """p = softmax(x W), and y = Σₑ pₑ · expertₑ(x) over the token's k likeliest experts, in ascending order."""
        logits, router_cache = self.router.forward(x, context)
        p, chosen = route(logits, self.active)

        ring = context.ring
        bins, bin_count = (chosen, self.count) if ring is None else ring.by_block(chosen, self.count)
        rows, counts, order = dispatch(x, bins, bin_count)
        routed: Any = rows, counts
        results, experts_cache = self.experts.forward(routed, context)
        y, outputs = combine(results, order, p, chosen)

        load = _sum_over_tokens((chosen[..., None] == np.arange(self.count)).sum(axis=-2), ring)
        slope = balance_slope(load, self.active, self.balance)
        whole = context if ring is None else ring.whole_context(context)
        term = whole.add_loss("balance", (slope * _sum_over_tokens(p, ring)).sum())
        term.load = {self.name: load}
        return y, (router_cache, experts_cache, p, chosen, order, outputs, slope, term)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """The choice itself has no gradient, and nor has f. With oₑ = expertₑ(x):

        doₑ     = pₑ dy                                  for the chosen experts
        dpₑ     = dy · oₑ if e was chosen, + ∂term/∂pₑ   (…, E)
        dlogits = p · (dp − Σₑ pₑ dpₑ)                   (…, E)

        x was used by the router and by k experts, so dx is the sum of what they return.
        """
        router_cache, experts_cache, p, chosen, order, outputs, slope, term = cache
        doutputs = np.take_along_axis(p, chosen, axis=-1)[..., None] * dy[..., None, :]
        drows = self.experts.backward(doutputs.reshape(-1, dy.shape[-1])[order], experts_cache)

        dp = np.zeros_like(p)
        np.put_along_axis(dp, chosen, (outputs * dy[..., None, :]).sum(axis=-1), axis=-1)
        dp += (term.gradient * slope).astype(p.dtype)
        dlogits = p * (dp - (p * dp).sum(axis=-1, keepdims=True))
        dx: Array = _unsorted(drows, order).reshape(outputs.shape).sum(axis=-2)
        return dx + self.router.backward(dlogits, router_cache)


class Experts(Layer):
    """Takes (rows, counts): the first counts[0] rows go through expert 0, the next counts[1] through expert 1, …"""

    is_tokenwise = True

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = {str(number): layer for number, layer in enumerate(layers)}

    def forward(self, x: Any, context: Context) -> tuple[Array, Cache]:
        rows, counts = x
        y, caches, context = np.empty_like(rows), [], _ExpertContext(context.training)
        for expert, part in self._busy(counts):
            y[part], cache = expert.forward(rows[part], context)
            caches.append(cache)
        return y, (counts, caches)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """An expert that got no rows adds nothing to its gradient, which stays zero."""
        (counts, caches), dx = cache, np.empty_like(dy)
        for (expert, part), expert_cache in zip(self._busy(counts), caches, strict=True):
            dx[part] = expert.backward(dy[part], expert_cache)
        return dx

    def _busy(self, counts: Array) -> list[tuple[Layer, slice]]:
        parts = zip(self.layers.values(), counts, np.cumsum(counts), strict=True)
        return [(expert, slice(end - count, end)) for expert, count, end in parts if count]

    def _members(self) -> Iterator[tuple[str, object]]:
        yield from self.layers.items()


def mixtures_in(model: Layer) -> list[MixtureOfExperts]:
    return [layer for layer in model.named_layers().values() if isinstance(layer, MixtureOfExperts)]


def expert_parameters(*layers: Layer) -> set[Parameter]:
    """Those of all experts in these layers. A router's are not among them."""
    mixtures = [mixture for layer in layers for mixture in mixtures_in(layer)]
    return {parameter for mixture in mixtures for parameter in mixture.experts.named_parameters().values()}


class _ExpertContext(Context):
    def use(self, name: str) -> tuple[str, int]:
        raise UsageError(
            f"{name} is inside an expert, which sees loose tokens and so cannot draw random numbers or add to the "
            "loss. Put dropout after the MixtureOfExperts"
        )


def _unsorted(rows: Array, order: Array) -> Array:
    result = np.empty_like(rows)
    result[order] = rows
    return result


def _sum_over_tokens(values: Array, ring: Any) -> Array:
    """(…, E) → (E,), over the whole micro-batch, of which context parallelism gives a rank only a part."""
    total: Array = values.reshape(-1, values.shape[-1]).sum(axis=0) if ring is None else ring.sum(values)
    return total

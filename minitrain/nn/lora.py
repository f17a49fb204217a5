"""LoRA (Hu et al., 2021): freeze a model, and train a correction of low rank beside each of its matrices.

A matrix of in × out weights gets r·(in + out) that are trained. Only those need a gradient, optimiser state and
communication. Afterwards the correction is added to the matrix, so the tuned model is no larger and no slower.
"""

from collections.abc import Iterator, Mapping

from minitrain import validation
from minitrain.errors import UsageError
from minitrain.nn import init
from minitrain.nn.arrays import Array, Cache, LazyWeights
from minitrain.nn.containers import map_layers
from minitrain.nn.forward_context import Context
from minitrain.nn.hyperparameters import is_built_in
from minitrain.nn.layer import Layer, is_plain, members
from minitrain.nn.linear import Linear
from minitrain.nn.parameter import Parameter


class LoRA(Layer):
    """`base` with an adapter: A is (in, rank) and B is (rank, out). B starts at zero, so nothing changes at first."""

    is_tokenwise = True

    def __init__(self, base: Linear, rank: int, alpha: float) -> None:
        inputs, outputs = base.weight.shape
        self.base = base
        self.rank = rank
        self.alpha = alpha
        self.lora_a = Linear(inputs, rank, bias=False)
        self.lora_b = Linear(rank, outputs, bias=False, weight_init=init.constant(0))

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = base(x) + (α/r)·(x A) B. The product A B, which is as large as W, is never formed."""
        y, base_cache = self.base.forward(x, context)
        low, a_cache = self.lora_a.forward(x, context)
        correction, b_cache = self.lora_b.forward(low * (self.alpha / self.rank), context)
        return y + correction, (base_cache, a_cache, b_cache)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """Both paths get dy, and x gets the sum of what comes back."""
        base_cache, a_cache, b_cache = cache
        dlow = self.lora_b.backward(dy, b_cache) * (self.alpha / self.rank)
        dx: Array = self.base.backward(dy, base_cache) + self.lora_a.backward(dlow, a_cache)
        return dx

    @property
    def weight(self) -> Parameter:
        return self.base.weight

    @property
    def bias(self) -> Parameter | None:
        return self.base.bias

    def _members(self) -> Iterator[tuple[str, object]]:
        """The base's parameters keep the names that they had, so that the plain model's weights still load."""
        yield from self.base.named_parameters().items()
        yield from super()._members()


def add_lora(model: Layer, rank: int, alpha: float | None = None) -> Layer:
    """Freeze `model`, put a `LoRA` in the place of each Linear in it, and return it. `alpha` defaults to 2·rank.

    A Linear that shares its weight with another layer stays as it is, since its adapter could not be merged.
    """
    rank = validation.whole_number("the LoRA rank", rank, least=1)
    alpha = validation.number("alpha", 2 * rank if alpha is None else alpha, lambda v: v > 0, "above 0")
    layers = list(model.named_layers().values())
    if present := {(layer.rank, layer.alpha) for layer in layers if isinstance(layer, LoRA)}:
        if present != {(rank, alpha)}:
            raise UsageError(
                f"the model already has LoRA, with (rank, alpha) = {min(present - {(rank, alpha)})}"
            )
        return model
    uses = [member for layer in layers for _, member in members(layer)]
    adapted = {
        id(layer): LoRA(layer, rank, alpha)
        for layer in layers
        if isinstance(layer, Linear) and (is_built_in(layer) or is_plain(layer, Linear))
        if sum(member is layer.weight for member in uses) == 1
    }
    if not adapted:
        raise UsageError("LoRA adapts nn.Linear layers, and the model has none with a weight of its own")
    model.freeze()
    for layer in layers:
        vars(layer).update(map_layers(vars(layer), lambda inner: adapted.get(id(inner), inner)))
    return adapted.get(id(model), model)


def is_adapter(name: str) -> bool:
    """Whether a parameter's name is that of an A or a B."""
    return f".{name}".endswith((".lora_a.weight", ".lora_b.weight"))


def merge_lora(model: Layer, weights: Mapping[str, Array]) -> Mapping[str, Array]:
    """From the `weights` of a model with LoRA, those with which the plain model computes the same."""
    layers = model.named_layers().items()
    return merged(weights, {n: layer.alpha / layer.rank for n, layer in layers if isinstance(layer, LoRA)})


def merged(weights: Mapping[str, Array], scales: Mapping[str, float]) -> LazyWeights:
    """W + (α/r)·A B in place of each W, computed when it is read. `scales` has α/r by the layer's name."""

    def read(name: str) -> Array:
        layer, _, tensor = name.rpartition(".")
        if tensor != "weight" or layer not in scales:
            return weights[name]
        a, b = (weights[f"{layer}.lora_{half}.weight".lstrip(".")] for half in "ab")
        total: Array = weights[name] + scales[layer] * (a @ b)
        return total

    return LazyWeights(dict.fromkeys(name for name in weights if not (scales and is_adapter(name))), read)
